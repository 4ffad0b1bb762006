// One block's tile of a GEMM: ROWS x COLUMNS results, over all of K or one split of it.

// Rows that are multiplied by the same weights.
struct Rows {
    index first;
    int count;
    const int* order;  // null, unless the rows were sorted by their expert

    static DEVICE Rows in_place(index tile, int most, index period) {
        const word tiles = (period + most - 1) / most;
        const index start = tile % tiles * most;
        return {index(tile / tiles * period + start), (int)min(period - start, (index)most), nullptr};
    }

    // As sort_by_expert.cu left them.
    static DEVICE Rows sorted(index tile, const unsigned char* scratch, index rows) {
        const int* const order = (const int*)scratch + COUNTERS;
        return {order[rows + 2 * tile], order[rows + 2 * tile + 1], order};
    }

    DEVICE index operator[](int r) const {
        const index at = first + min(r, count - 1);
        return order ? order[at] : at;
    }
};

// Eight warps of WARP_ROWS rows, TALL of them along the rows. They may cover more than ROWS, as wgmma takes
// 64. A thread holds pairs of columns, eight apart, in rows eight apart.
template <int ROWS_, int COLUMNS_, int WARP_ROWS_, int TALL, int WIDTH_> struct Tile {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, WARP_ROWS = WARP_ROWS_, WIDTH = WIDTH_;
    static constexpr int WARP_COLUMNS = COLUMNS * TALL / 8;
    static constexpr int OWN_ROWS = WARP_ROWS / 8, OWN_COLUMNS = WARP_COLUMNS / 4;
    static constexpr int PITCH = COLUMNS + 8, FLOATS = ROWS * PITCH;
    typedef float Sums[OWN_ROWS][OWN_COLUMNS];

    Rows rows;
    index first_column;
    int split, splits;
    word apart;  // the distance to the block with the next split of K

    static DEVICE int warp_row() { return threadIdx.x / 32 % TALL * WARP_ROWS; }
    static DEVICE int warp_column() { return threadIdx.x / 32 / TALL * WARP_COLUMNS; }
    static DEVICE int own_row(int r) { return warp_row() + r * 8 + threadIdx.x % 32 / 4; }
    static DEVICE int own_column(int c) { return warp_column() + c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2; }

    DEVICE bool has_column(int column) const { return WIDTH % COLUMNS == 0 || first_column + column < WIDTH; }
    DEVICE int first_of(int k_iterations, int part) const { return (int64)k_iterations * part / splits; }

    // In f32 throughout. Rows of `x` are padded with zeros to a multiple of 64.
    template <class Weights, int K>
    DEVICE void multiply_exactly(Sums& sums, const float* x, typename Weights::Buffer weights, index offset, index stride) const {
        constexpr int K_TILE = 32, LINE = K_TILE + 4, FRAGMENT = Weights::FRAGMENT, FRAGMENTS = K_TILE / FRAGMENT;
        constexpr int K_ITERATIONS = ceil_div(K, K_TILE);
        float* const a = (float*)shared;
        float* const b = a + ROWS * LINE;
        pdl_wait();
        for (int k = first_of(K_ITERATIONS, split) * K_TILE; k < first_of(K_ITERATIONS, split + 1) * K_TILE; k += K_TILE) {
            for (int at = threadIdx.x; at < ROWS * K_TILE; at += THREADS) {
                a[at / K_TILE * LINE + at % K_TILE] = x[(int64)rows[at / K_TILE] * (ceil_div(K, 64) * 64) + k + at % K_TILE];
            }
            for (int at = threadIdx.x; at < COLUMNS * FRAGMENTS; at += THREADS) {
                const int column = at / FRAGMENTS, own_k = k + at % FRAGMENTS * FRAGMENT;
                float w[FRAGMENT] = {};
                if (own_k < K && has_column(column)) {
                    const index place = offset + (first_column + column) * stride + own_k;
                    Weights::unpack(Weights::template move<FETCH>(weights, place, K - own_k), w);
                }
                write_vector<FRAGMENT>(b + column * LINE + at % FRAGMENTS * FRAGMENT, w);
            }
            __syncthreads();
#pragma unroll 1
            for (int j = 0; j < K_TILE; j += 4) {
                float xs[OWN_ROWS][4], ws[4];
                EACH(r, OWN_ROWS) read_vector<4>(xs[r], a + own_row(r) * LINE + j);
                EACH(c, OWN_COLUMNS) {
                    read_vector<4>(ws, b + own_column(c) * LINE + j);
                    EACH(r, OWN_ROWS) EACH(i, 4) sums[r][c] = fmaf(xs[r][i], ws[i], sums[r][c]);
                }
            }
            __syncthreads();
        }
    }

    // The accumulators go to a staging buffer, so that the epilogue can read them along rows. It is in shared
    // memory, or in scratch memory with split-K.
    DEVICE float* staging_buffer(unsigned char* scratch, int block_floats) const {
        return splits == 1 ? (float*)shared : (float*)scratch + COUNTERS + blockIdx.x * block_floats;
    }

    DEVICE void stage_sums(float* to, const Sums& sums) const {
        EACH(r, OWN_ROWS) if (own_row(r) < rows.count) {
            EACH(c, OWN_COLUMNS / 2) write_vector<2>(to + own_row(r) * PITCH + own_column(2 * c), sums[r] + 2 * c);
        }
    }

    // Whether all splits have staged their sums. It is true only in the last block to arrive.
    DEVICE bool complete(unsigned char* scratch) const {
        __syncthreads();
        if (splits == 1) return true;
        return __syncthreads_or(threadIdx.x == 0 && arrive((int*)scratch + blockIdx.x - split * apart) == splits - 1);
    }

    // Adds up the splits for the epilogue, where eight lanes share a row. The order is fixed, so results
    // repeat.
    DEVICE void total(float* to, const float* staged, int block_floats, int r) const {
        const float* from = staged - split * apart * block_floats + r * PITCH + threadIdx.x % 8 * 4;
        EACH(i, COLUMNS / 8) to[i] = 0;
        constexpr int TOGETHER = 512 / COLUMNS;  // splits whose loads are in flight at once
#pragma unroll 1
        for (int first = 0; first < splits; first += TOGETHER) {
            float parts[TOGETHER][COLUMNS / 8] = {};
            EACH(part, TOGETHER) if (first + part < splits) {
                EACH(c, COLUMNS / 32) read_vector<4>(parts[part] + 4 * c, from + (first + part) * apart * block_floats + 32 * c);
            }
            EACH(part, TOGETHER) EACH(i, COLUMNS / 8) to[i] += parts[part][i];
        }
    }
};
