// A block's bitonic sort. A key is a value's rank and then its index, so equal values keep their order.

typedef unsigned long long Key;
constexpr Key LAST_KEY = ~0ull;

// NaN comes last in both directions.
DEVICE Key key_of(float value, word at, bool descending) {
    const word bits = value == 0 ? 0 : __float_as_uint(value) ^ (word)descending << 31;
    const word rank = value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
    return (Key)rank << 32 | at;
}

DEVICE word least_in_warp(word x) {
#if __CUDA_ARCH__ >= 800
    return __reduce_min_sync(~0u, x);
#else
    EACH(level, 5) x = min(x, __shfl_xor_sync(~0u, x, 1 << level));
    return x;
#endif
}

// `count` is a power of two.
DEVICE void sort_keys(Key* keys, word count) {
    __syncthreads();
    for (word sorted = 2; sorted && sorted <= count; sorted *= 2) {
        for (word gap = sorted / 2; gap; gap /= 2) {
            for (word pair = threadIdx.x; pair < count / 2; pair += THREADS) {
                const word low = 2 * pair - (pair & (gap - 1));
                const Key a = keys[low], b = keys[low + gap];
                if ((a > b) == !(low & sorted)) keys[low] = b, keys[low + gap] = a;
            }
            __syncthreads();
        }
    }
}
