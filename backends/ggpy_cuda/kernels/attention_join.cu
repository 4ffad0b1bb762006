// Finishes the softmax of one head of one token from its splits, of which there are 64 at most.
constexpr int VALUE_SIZE = $value_size, OWN = ceil_div(VALUE_SIZE, THREADS);
constexpr int TOGETHER = OWN > 1 ? 16 : 32;  // splits whose loads are in flight at once
const auto has = [](int c) { return c * THREADS + threadIdx.x < VALUE_SIZE; };
const int lane = threadIdx.x % 32;
const auto join = [&](index partial_row, index row) {
    const auto* const own = PartialSoftmax<VALUE_SIZE>::of(scratch, partial_row, splits);
    float tops[2], totals[2], decays[2];
    EACH(i, 2) {
        tops[i] = 32 * i + lane < splits ? own[32 * i + lane].copies[0].top : -INFINITY_F32;
        totals[i] = 32 * i + lane < splits ? own[32 * i + lane].copies[0].total : 0.0f;
    }
    const float shift = shift_of(reduce<Largest, 32>(fmaxf(tops[0], tops[1])));
    EACH(i, 2) decays[i] = expf(tops[i] - shift);
    const float total = reduce<Sum, 32>(totals[0] * decays[0] + totals[1] * decays[1]);
    EACH(i, 2) if (totals[i] == 0) decays[i] = -1;  // a split without keys wrote no sums
    float sum[OWN] = {};
#pragma unroll 1
    for (int base = 0; base < splits; base += TOGETHER) {
        float sums[TOGETHER][OWN], decay[TOGETHER];
        EACH(i, TOGETHER) {
            decay[i] = __shfl_sync(~0u, base < 32 ? decays[0] : decays[1], base + i);
            EACH(c, OWN) sums[i][c] = decay[i] >= 0 && has(c) ? (own + base)[i].sums[c * THREADS + threadIdx.x] : 0.0f;
        }
        EACH(i, TOGETHER) EACH(c, OWN) sum[c] = fmaf(sums[i][c], decay[i], sum[c]);
    }
    EACH(c, OWN) if (has(c)) out[row * VALUE_SIZE + c * THREADS + threadIdx.x] = total == 0 ? 0.0f : sum[c] / total;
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
