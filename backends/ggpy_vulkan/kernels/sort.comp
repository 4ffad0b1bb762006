// A bitonic sort of one row, by one block. A key is a value's rank and then its index, so equal
// values keep their order. Keys lie in shared memory if they fit, and in scratch memory if not.
#if $in_shared
#define KEY(at) uvec2(quads[int(at) >> 1][int(at) << 1 & 2], quads[int(at) >> 1][int(at) << 1 & 2 | 1])
#define SET_KEY(at, key) EACH(i, 2) quads[int(at) >> 1][int(at) << 1 & 2 | i] = key[i]
#define MEET barrier()
#else
#define KEY(at) SharedPair(scratch + (address(block) * address(padded) + address(at)) * 8).bits
#define SET_KEY(at, key) KEY(at) = key
#define MEET memoryBarrierBuffer(); barrier()
#endif
for (index at = thread; at < padded; at += THREADS) {
    const uint given = at < width ? uint(read_i32(x, index(block) * width + at)) : ~0u;
    const uint size = given & 0x7fffffffu;
    const bool negative = size != 0 && (given != size) != (descending != 0);
    const uvec2 key = uvec2(at, size > 0x7f800000u ? ~0u : negative ? 0x7fffffffu - size : 0x80000000u + size);
    SET_KEY(at, key);
}
MEET;
for (index sorted = 2; sorted <= padded; sorted *= 2) {
    for (index gap = sorted / 2; gap > 0; gap /= 2) {
        for (index pair = thread; pair < padded / 2; pair += THREADS) {
            const index low = 2 * pair - (pair & gap - 1), high = low + gap;
            const uvec2 a = KEY(low), b = KEY(high);
            if (packUint2x32(a) > packUint2x32(b) == ((low & sorted) == 0)) {
                SET_KEY(low, b);
                SET_KEY(high, a);
            }
        }
        MEET;
    }
}
for (index at = thread; at < kept; at += THREADS) write_i32(result, index(block) * kept + at, int(KEY(at).x));
