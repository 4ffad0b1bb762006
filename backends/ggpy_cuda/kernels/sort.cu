// A bitonic sort of one row, by one block. A key is a value's rank and then its index, so equal
// values keep their order. Keys lie in shared memory if they fit, and in scratch memory if not.
typedef unsigned long long Key;
Key* const keys = $in_shared ? (Key*)shared : (Key*)scratch + blockIdx.x * padded;
wait_for_earlier_steps();
for (index at = threadIdx.x; at < padded; at += THREADS) {
    const float value = at < width ? x[blockIdx.x * width + at] : float_bits(0x7fffffff);
    const word bits = value == 0 ? 0 : __float_as_uint(value) ^ (word)descending << 31;
    const word rank = value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
    keys[at] = (Key)rank << 32 | at;
}
__syncthreads();
for (index sorted = 2; sorted <= padded; sorted *= 2) {
    for (index gap = sorted / 2; gap; gap /= 2) {
        for (index pair = threadIdx.x; pair < padded / 2; pair += THREADS) {
            const index low = 2 * pair - (pair & (gap - 1));
            const Key a = keys[low], b = keys[low + gap];
            if ((a > b) == !(low & sorted)) keys[low] = b, keys[low + gap] = a;
        }
        __syncthreads();
    }
}
for (index at = threadIdx.x; at < kept; at += THREADS) out[blockIdx.x * kept + at] = (word)keys[at];
