// Finishes the softmax of one head of one token from its splits, of which there are 64 at most.
constexpr int VALUE_SIZE = $value_size;
const int lane = threadIdx.x % 32;
const auto join = [&](index partial_row, index row) {
    const auto* const own = PartialSoftmax<VALUE_SIZE>::of(scratch, partial_row, splits);
    float tops[2], totals[2], decays[2];
    EACH(i, 2) {
        tops[i] = 32 * i + lane < splits ? own[32 * i + lane].top : -INFINITY_F32;
        totals[i] = 32 * i + lane < splits ? own[32 * i + lane].total : 0.0f;
    }
    const float shift = shift_of(reduce<Largest, 32>(fmaxf(tops[0], tops[1])));
    EACH(i, 2) decays[i] = expf(tops[i] - shift);
    const float total = reduce<Sum, 32>(totals[0] * decays[0] + totals[1] * decays[1]);
    EACH(i, 2) if (totals[i] == 0) decays[i] = -1;  // a split without keys wrote no sums
    for (int first = 0; first < VALUE_SIZE; first += THREADS) {
        const int column = min(first + (int)threadIdx.x, VALUE_SIZE - 1);
        float sum = 0;
        for (int base = 0; base < splits; base += 16) {
            float sums[16];
            EACH(i, 16) sums[i] = own[min(base + i, (int)splits - 1)].sums[column];
            EACH(i, 16) {
                const float decay = __shfl_sync(~0u, base < 32 ? decays[0] : decays[1], base + i);
                if (decay >= 0) sum = fmaf(sums[i], decay, sum);
            }
        }
        if (first + threadIdx.x < VALUE_SIZE) out[row * VALUE_SIZE + column] = total == 0 ? 0.0f : sum / total;
    }
};

#if $is_short  // scratch has rows for each short sequence of a ragged batch, and a block takes all its tokens
if (!$settled) pdl_wait();
const auto offset_of = [&](index sequence) { return clamped<index>($offset, tokens); };
const index sequence = blockIdx.x / (word)heads, head = blockIdx.x % (word)heads;
const index first_token = offset_of(sequence), count = offset_of(sequence + 1) - first_token;
pdl_wait();
for (int token = 0; token < count && count <= $short_tokens; ++token) {
    join((sequence * $short_tokens + token) * heads + head, (first_token + token) * heads + head);
}
#else
pdl_wait();
join(blockIdx.x, blockIdx.x);
#endif
