// The parts of flash attention: tiles in shared memory, and the online softmax.

// Named barriers. Each tile of queries has an OWN.
enum { WHOLE_BLOCK, PRODUCERS, TURN, OWN = TURN + CONSUMERS };

constexpr int QUERY_TILES = CONSUMERS / SHARERS;

// A thread of the producer copies 16 bytes of each slice of every ROW_STEP-th row. That is 8 values, or 16 in Q8.
constexpr int ROW_STEP = Q8 ? 32 : 16, OWN_ROWS = ceil_div(KEYS, ROW_STEP);
DEVICE word own_row() { return threadIdx.x % 128 / (128 / ROW_STEP); }
DEVICE word own_column() { return threadIdx.x % (128 / ROW_STEP) * (ROW_STEP / 2); }

// One instruction, where the compiler would multiply in 64 bits.
DEVICE const unsigned char* advanced(const unsigned char* from, int count, int bytes) {
    asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(from) : "r"(count), "r"(bytes));
    return from;
}

// What a thread copies from a pool of pages, from some element of its rows on. An address then takes one multiply-add.
struct OwnPart {
    const unsigned char* start;
    int page_bytes, row_bytes;

    template <class T> DEVICE OwnPart(const Cache<T>& pool, int kv_head, word first)
        : start(opaque((const unsigned char*)(pool.row(0, kv_head, own_row() % 16) + first))),
          page_bytes(pool.entry_stride * sizeof(T)), row_bytes(pool.row_stride * sizeof(T)) {}
};

// The pages of a thread's rows in a tile, whose first key is a multiple of 16.
template <int PAGE> struct TilePages {
    int pages[OWN_ROWS];
    word first;

    // Lane i of each warp has looked up the page of the 16 rows from 16 * i.
    DEVICE TilePages(int looked_up, word first) : first(first) {
        EACH(i, OWN_ROWS) pages[i] = __shfl_sync(~0u, looked_up, sixteen(i));
    }

    static DEVICE word sixteen(int i) { return own_row() / 16 + i * ROW_STEP / 16; }

    DEVICE const unsigned char* row(const OwnPart& part, int i) const {
        const unsigned char* const page = advanced(part.start, pages[i], part.page_bytes);
        return PAGE == 16 ? page : advanced(page, (first / 16 + sixteen(i)) % (PAGE / 16) * 16, part.row_bytes);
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
        const int row = own_row(), column = own_column();
        unsigned char* const to = (unsigned char*)at(row, column);
        from += min(row, count - 1) * stride + column;
        EACH(i, ROWS / 16) {
            EACH(slice, SLICES) if (COLUMNS % 64 == 0 || 64 * slice + column < COLUMNS) {
                cp_async_16(to + slice * SLICE_BYTES + i * 16 * 128, from + 64 * slice, row + 16 * i < count);
            }
            if (row + 16 * (i + 1) < count) from += 16 * stride;
        }
    }

    // A thread's place in the rows and slices that it copies, and whether it has one there.
    DEVICE unsigned char* own(int i, int slice, int further = 0) const {
        return (unsigned char*)at(own_row(), own_column() + further) + slice * SLICE_BYTES + i * ROW_STEP * 128;
    }

    static DEVICE bool owns(int i) { return ROW_STEP * (i + 1) <= ROWS || ROW_STEP * i + own_row() < ROWS; }
    static DEVICE bool owns(int i, int slice) { return owns(i) && (64 * (slice + 1) <= COLUMNS || 64 * slice + own_column() < COLUMNS); }

    template <int PAGE> DEVICE void load(const TilePages<PAGE>& pages, OwnPart values, int count) const {
        EACH(i, OWN_ROWS) EACH(slice, SLICES) if (owns(i, slice)) {
            cp_async_16(own(i, slice), pages.row(values, i) + 128 * slice, (int)own_row() + ROW_STEP * i < count);
        }
    }

    // Q8 is decoded in place, by the four threads that copied a row. Its quants wait in one half of each line, side by
    // side, or each 16 bytes would be a request to L2. The words around its scales wait in the other half, four to a line.
    DEVICE unsigned char* raw(int i, int slice, bool scales) const {
        const word row = own_row(), chunk = scales ? row / 2 % 4 : threadIdx.x % 4;
        return start + slice * SLICE_BYTES + (row + i * ROW_STEP) * 128 + (row + scales) % 2 * 64 + chunk * 16;
    }

    // `marks` gets two bits for each row: whether it is past `count`, and whether its scales start within a word.
    template <int BLOCK, int PAGE> DEVICE void load(const TilePages<PAGE>& pages, OwnPart quants, OwnPart scales, word& marks, int count) const {
        constexpr int SCALE_BYTES = 2 * ceil_div(COLUMNS, BLOCK);
        marks = 0;
        EACH(i, OWN_ROWS) {
            EACH(slice, SLICES) if (owns(i, slice)) cp_async<16>(raw(i, slice, false), pages.row(quants, i) + 64 * slice);
            const unsigned char* const first = pages.row(scales, i);
            const word skipped = (int64)first & 2;
            marks |= (skipped | (int)own_row() + ROW_STEP * i >= count) << 2 * i;
            EACH(line, ceil_div(SCALE_BYTES + 2, 16)) {
                const word byte = 16 * line + threadIdx.x % 4 * 4;
                if (owns(i) && byte < SCALE_BYTES + skipped) cp_async<4>(raw(i, line, true) + byte % 16, first - skipped + byte);
            }
        }
    }

    // The last slice goes first, as earlier ones hold its scales. A block whose values f16 may not hold becomes NaN,
    // since an infinite key could pass for a hidden one.
    template <int BLOCK> DEVICE void decode(word marks) const {
        constexpr word ONES = 0x3c003c00, MINUS_1152 = 0xe480e480, LARGEST_SCALE = 0x6007;
        uint4 quants[2] = {};
        word scales[2] = {};
        const auto read = [&](int n) {
            const int i = n / SLICES, slice = SLICES - 1 - n % SLICES;
            if (i == OWN_ROWS || !owns(i, slice)) return;
            const word byte = (marks >> 2 * i & 2) + (64 * slice + own_column()) / BLOCK * 2;
            quants[n % 2] = *(const uint4*)raw(i, slice, false);
            scales[n % 2] = ((const f16*)(raw(i, byte / 16, true) + byte % 16))->bits;
        };
        __syncwarp();
        read(0);
        EACH(n, OWN_ROWS * SLICES) {
            const int i = n / SLICES, slice = SLICES - 1 - n % SLICES;
            read(n + 1);
            __syncwarp();
            const word bits = scales[n % 2], scale = marks >> 2 * i & 1 ? 0 : (bits & 0x7fff) > LARGEST_SCALE ? 0x7fff7fff : bits * 0x10001;
            const auto pair = [&](word four, word pick) {  // under the byte 0x64, a byte b is 1024 + b in f16
                return fma_pairs<false>(fma_pairs<false>(__byte_perm(four ^ 0x80808080, 0x64646464, pick), ONES, MINUS_1152), scale, 0);
            };
            const auto eight = [&](word low, word high) { return uint4{pair(low, 0x4140), pair(low, 0x4342), pair(high, 0x4140), pair(high, 0x4342)}; };
            if (owns(i, slice)) {
                *(uint4*)own(i, slice) = eight(quants[n % 2].x, quants[n % 2].y);
                *(uint4*)own(i, slice, 8) = eight(quants[n % 2].z, quants[n % 2].w);
            }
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
