// The parts of flash attention: tiles in shared memory, and the online softmax.

// Named barriers. Each tile of queries has an OWN.
enum { WHOLE_BLOCK, PRODUCERS, TURN, OWN = TURN + CONSUMERS };

constexpr int QUERY_TILES = CONSUMERS / SHARERS;

// Where the rows of a tile lie in a pool of pages. Lane i of each warp holds the page of the 16 rows from 16 * i.
template <int PAGE> struct TilePages {
    int kv_head, page;
    word first;  // the first key, a multiple of 16

    template <class T> DEVICE const T* row(const Cache<T>& cache, word sixteen, word row) const {
        return cache.row(__shfl_sync(~0u, page, sixteen), kv_head, (first / 16 + sixteen) % ceil_div(PAGE + !PAGE, 16) * 16 + row);
    }
};

// A matrix of f16 in shared memory, in slices of 64 columns. A row has a swizzled line of 128 bytes in each.
template <int ROWS, int COLUMNS> struct SwizzledTile {
    static constexpr int SLICES = ceil_div(COLUMNS, 64), SLICE_BYTES = ROWS * 128, BYTES = SLICES * SLICE_BYTES;

    unsigned char* start;

    DEVICE f16* at(word row, word column) const {
        return (f16*)(start + column / 64 * SLICE_BYTES + row * 128 + (column / 8 ^ row) % 8 * 16) + column % 8;
    }

    // A warpgroup copies it. Rows from `count` on become zeros: they may hold anything, and a weight of 0 would
    // not hide a NaN.
    DEVICE void load(const f16* from, int64 stride, int count) const {
        const int row = threadIdx.x % 128 / 8, column = threadIdx.x % 8 * 8;
        unsigned char* const to = (unsigned char*)at(row, column);
        from += min(row, count - 1) * stride + column;
        EACH(i, ROWS / 16) {
            EACH(slice, SLICES) if (COLUMNS % 64 == 0 || 64 * slice + column < COLUMNS) {
                cp_async_16(to + slice * SLICE_BYTES + i * 16 * 128, from + 64 * slice, row + 16 * i < count);
            }
            if (row + 16 * (i + 1) < count) from += 16 * stride;
        }
    }

    // The same from pages, and from their column `start`.
    template <int BLOCK, int PAGE> DEVICE void load(TilePages<PAGE> pages, const Cache<f16>& cache, const Cache<f16>&, int start, int count) const {
        const int row = threadIdx.x % 128 / 8, column = threadIdx.x % 8 * 8;
        unsigned char* const to = (unsigned char*)at(row, column);
        EACH(i, ROWS / 16) {
            const f16* const from = pages.row(cache, i, row) + start + column;
            EACH(slice, SLICES) if (COLUMNS % 64 == 0 || 64 * slice + column < COLUMNS) {
                cp_async_16(to + slice * SLICE_BYTES + i * 16 * 128, from + 64 * slice, row + 16 * i < count);
            }
        }
    }

    // Q8 is decoded in place, 16 values at a time, by the thread that copied them. Their quants wait where the first
    // 8 will be. Where the others will be, there is the word around their scale, and the byte_perm that picks it, or 0.
    template <int BLOCK, int PAGE> DEVICE void load(TilePages<PAGE> pages, const Cache<i32>& quants, const Cache<f16>& scales, int start, int count) const {
        each_q8_row([&](word row) {
            const i32* const own_quants = pages.row(quants, row / 16, row % 16);
            const f16* const own_scales = pages.row(scales, row / 16, row % 16);
            each_q8_column([&](word column) {
                const int64 scale = (int64)(own_scales + (start + column) / BLOCK);
                word* const spare = (word*)at(row, column + 8);
                cp_async_16(at(row, column), own_quants + (start + column) / 4, true);
                cp_async<4>(spare, (const void*)(scale & ~3ll));
                spare[1] = (int)row >= count ? 0x4444 : scale & 2 ? 0x3232 : 0x1010;
            });
        });
    }

    // A block whose values f16 may not hold becomes NaN, as an infinite key could pass for a hidden one.
    DEVICE void decode() const {
        constexpr word ONES = 0x3c003c00, MINUS_1152 = 0xe480e480, LARGEST_SCALE = 0x6007;
        each_q8_row([&](word row) {
            each_q8_column([&](word column) {
                Pack<word, 4>* const to[] = {(Pack<word, 4>*)at(row, column), (Pack<word, 4>*)at(row, column + 8)};
                const Pack<word, 4> quants = *to[0];
                word scale = __byte_perm(to[1]->at[0], 0, to[1]->at[1]);
                if ((scale & 0x7fff) > LARGEST_SCALE) scale = 0x7fff7fff;
                EACH(half, 2) {
                    Pack<word, 4> pairs;
                    EACH(i, 4) {  // under the byte 0x64, a byte b is 1024 + b in f16
                        const word biased = __byte_perm(quants.at[2 * half + i / 2] ^ 0x80808080, 0x64, i % 2 ? 0x4342 : 0x4140);
                        pairs.at[i] = fma_pairs<false>(fma_pairs<false>(biased, ONES, MINUS_1152), scale, 0);
                    }
                    *to[half] = pairs;
                }
            });
        });
    }

    template <class Run> static DEVICE void each_q8_row(Run run) {
#pragma unroll 1
        for (word row = threadIdx.x % 128 / 4; row < ROWS; row += 32) run(row);
    }

    template <class Run> static DEVICE void each_q8_column(Run run) {
        const word column = threadIdx.x % 4 * 16;
        EACH(slice, SLICES) if (COLUMNS % 64 == 0 || 64 * slice + column < COLUMNS) run(64 * slice + column);
    }
};

typedef SwizzledTile<QUERY_ROWS, SIZE> QueryTile;
typedef SwizzledTile<KEYS, SIZE> KeyTile;
typedef SwizzledTile<KEYS, VALUES> ValueTile;
typedef StageBarriers<STAGES, WGMMA> KeyBarriers;
typedef StageBarriers<STAGES, WGMMA, !VALUES_IN_KEYS> ValueBarriers;

DEVICE KeyTile key_tile(word number) { return {shared + QUERY_TILES * QueryTile::BYTES + number % STAGES * KeyTile::BYTES}; }

DEVICE ValueTile value_tile(word number, int first_value) {
    if constexpr (VALUES_IN_KEYS) return {key_tile(number).start + first_value / 64 * KeyTile::SLICE_BYTES};
    return {key_tile(0).start + STAGES * KeyTile::BYTES + number % STAGES * ValueTile::BYTES};
}

// A weight of 0 would not hide a value that is not finite. So the producers make such a value 0, and its key
// NaN, which reaches only the queries that see it.
DEVICE void move_nan_to_keys(KeyTile keys, ValueTile values) {
    constexpr int COLUMNS = SHARERS * VALUES;
#pragma unroll 1
    for (word at = threadIdx.x % 128; at < KEYS * COLUMNS; at += 128) {
        f16& value = *values.at(at / COLUMNS, at % COLUMNS);
        if ((value.bits & 0x7c00) == 0x7c00) value.bits = 0, keys.at(at / COLUMNS, SIZE - 1)->bits = 0x7fff;
    }
}

// A warp has 16 queries. Their scores and sums are in the layout of an MMA's result: a lane's value i is in the
// row `lane / 4 + 8 * half_of(i)`.
constexpr DEVICE int half_of(int i) { return i / 2 % 2; }
DEVICE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

typedef float Scores[KEYS / 2];
typedef word Weights[KEYS / 16][4];

// Writes one query times `scale` to its row of the tile, shared among a quad of lanes. It is scaled again by a power
// of two so as to fit f16, and the result undoes that.
template <int VEC, class T> DEVICE float store_query(QueryTile tile, int row, const T* query, float scale) {
    float x[SIZE / 4], largest = 0;
    EACH(i, SIZE / 4 / VEC) read_vector<VEC>(x + i * VEC, query + i * VEC / 4 * 16 + threadIdx.x % 4 * 4 + i * VEC % 4);
    EACH(i, SIZE / 4) largest = fmaxf(largest, fabsf(x[i] *= scale));
    const float fit = f16_scale(reduce<Largest, 4>(largest));
    EACH(i, SIZE / 4) x[i] *= fit;
    EACH(i, SIZE / 16) write_vector<4>(tile.at(row, 16 * i + threadIdx.x % 4 * 4), x + 4 * i);
    return 1.0f / fit;
}

// Of a lane's two rows. With BASE_TWO, the scores have been multiplied by log2(e). `top` follows the largest score
// only when that gets well ahead, so the sums seldom need rescaling.
template <bool BASE_TWO> struct OnlineSoftmax {
    static constexpr float SLACK = 5;

    float top[2] = {-INFINITY_F32, -INFINITY_F32}, total[2] = {}, decay[2];

    static DEVICE float power(float x) { return exp2_fast(BASE_TWO ? x : x * LOG2_E); }
    DEVICE float natural_top(int half) const { return BASE_TWO ? top[half] * (1 / LOG2_E) : top[half]; }

    // Turns scores into weights. Each is first multiplied by its row's `factor`, a power of two.
    DEVICE void advance(Scores& scores, const float (&factor)[2]) {
        float largest[4] = {scores[0], scores[1], scores[2], scores[3]}, shift[2], sums[4] = {};
        EACH(i, KEYS / 2 - 4) largest[i % 4] = fmaxf(largest[i % 4], scores[i + 4]);
        EACH(half, 2) {
            const float own = reduce<Largest, 4>(fmaxf(largest[2 * half], largest[2 * half + 1])) * factor[half];
            const bool rises = own - top[half] > SLACK;
            decay[half] = rises ? power(top[half] - own) : 1.0f;
            if (rises) top[half] = own;
            shift[half] = shift_of(top[half]);
        }
        EACH(i, KEYS / 2) sums[i % 4] += scores[i] = power(fmaf(scores[i], factor[half_of(i)], -shift[half_of(i)]));
        EACH(half, 2) total[half] = fmaf(total[half], decay[half], sums[2 * half] + sums[2 * half + 1]);
    }

    template <int N> DEVICE void rescale(float (&sums)[N]) const {
        if (__any_sync(~0u, decay[0] != 1 || decay[1] != 1)) { EACH(i, VALUES / 2) sums[i] *= decay[half_of(i)]; }
    }
};
