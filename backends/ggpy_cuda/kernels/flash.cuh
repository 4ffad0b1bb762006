// The parts of flash attention: tiles in shared memory, and the online softmax.

// Named barriers. Each tile of queries has an OWN.
enum { WHOLE_BLOCK, PRODUCERS, TURN, OWN = TURN + CONSUMERS };

constexpr int QUERY_TILES = CONSUMERS / SHARERS;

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
