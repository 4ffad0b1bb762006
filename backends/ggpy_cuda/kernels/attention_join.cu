// Finishes the softmax of one head of one token from its splits, of which there are 64 at most.
constexpr int VALUE_SIZE = $value_size;
const auto* const own = PartialSoftmax<VALUE_SIZE>::of(scratch, blockIdx.x, splits);
const int lane = threadIdx.x % 32;
pdl_wait();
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
    if (first + threadIdx.x < VALUE_SIZE) out[(index)blockIdx.x * VALUE_SIZE + column] = total == 0 ? 0.0f : sum / total;
}
