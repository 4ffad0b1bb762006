// A block's share of a matmul over many rows: ROWS x COLUMNS results, over some of the depth.

// Some rows that meet the same weights.
struct Rows {
    index first;
    int count;
    const int* order;  // null, unless the rows were sorted by their expert

    static DEVICE Rows in_place(index tile, int most, index period) {
        const word tiles = (period + most - 1) / most;
        const index start = tile % tiles * most;
        return {index(tile / tiles * period + start), (int)min(period - start, (index)most), nullptr};
    }

    // As group.cu left them.
    static DEVICE Rows sorted(index tile, const unsigned char* scratch, index rows) {
        const int* const order = (const int*)scratch + COUNTERS;
        return {order[rows + 2 * tile], order[rows + 2 * tile + 1], order};
    }

    DEVICE index operator[](int r) const {
        const index at = first + min(r, count - 1);
        return order ? order[at] : at;
    }
};

// Eight warps of WARP_ROWS, stacked TALL; that may be more than ROWS, as a warpgroup takes 64.
// A thread holds pairs of columns, eight apart, in rows eight apart.
template <int ROWS_, int COLUMNS_, int WARP_ROWS_, int TALL, int WIDTH_> struct Tile {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, WARP_ROWS = WARP_ROWS_, WIDTH = WIDTH_;
    static constexpr int WARP_COLUMNS = COLUMNS * TALL / 8;
    static constexpr int OWN_ROWS = WARP_ROWS / 8, OWN_COLUMNS = WARP_COLUMNS / 4;
    static constexpr int PITCH = COLUMNS + 8, FLOATS = ROWS * PITCH;
    typedef float Sums[OWN_ROWS][OWN_COLUMNS];

    Rows rows;
    index first_column;
    int split, splits;
    word apart;  // from this block to the one with the next part of the depth

    static DEVICE int warp_row() { return threadIdx.x / 32 % TALL * WARP_ROWS; }
    static DEVICE int warp_column() { return threadIdx.x / 32 / TALL * WARP_COLUMNS; }
    static DEVICE int own_row(int r) { return warp_row() + r * 8 + threadIdx.x % 32 / 4; }
    static DEVICE int own_column(int c) { return warp_column() + c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2; }

    DEVICE bool has_column(int column) const { return WIDTH % COLUMNS == 0 || first_column + column < WIDTH; }
    DEVICE int first_of(int steps, int part) const { return (int64)steps * part / splits; }

    // In f32 throughout. Rows of `x` are padded with zeros to a multiple of 64.
    template <class Weights, int DEPTH>
    DEVICE void multiply_exactly(Sums& sums, const float* x, typename Weights::Buffer weights, index offset, index stride) const {
        constexpr int STEP = 32, LINE = STEP + 4, PIECE = Weights::PIECE, PIECES = STEP / PIECE;
        constexpr int STEPS = ceil_div(DEPTH, STEP);
        float* const a = (float*)shared;
        float* const b = a + ROWS * LINE;
        wait_for_earlier_steps();
        for (int k = first_of(STEPS, split) * STEP; k < first_of(STEPS, split + 1) * STEP; k += STEP) {
            for (int at = threadIdx.x; at < ROWS * STEP; at += THREADS) {
                a[at / STEP * LINE + at % STEP] = x[(int64)rows[at / STEP] * (ceil_div(DEPTH, 64) * 64) + k + at % STEP];
            }
            for (int at = threadIdx.x; at < COLUMNS * PIECES; at += THREADS) {
                const int column = at / PIECES, depth = k + at % PIECES * PIECE;
                float w[PIECE] = {};
                if (depth < DEPTH && has_column(column)) {
                    const index place = offset + (first_column + column) * stride + depth;
                    Weights::unpack(Weights::template move<FETCH>(weights, place, DEPTH - depth), w);
                }
                write_run<PIECE>(b + column * LINE + at % PIECES * PIECE, w);
            }
            __syncthreads();
#pragma unroll 1
            for (int j = 0; j < STEP; j += 4) {
                float xs[OWN_ROWS][4], ws[4];
                EACH(r, OWN_ROWS) read_run<4>(xs[r], a + own_row(r) * LINE + j);
                EACH(c, OWN_COLUMNS) {
                    read_run<4>(ws, b + own_column(c) * LINE + j);
                    EACH(r, OWN_ROWS) EACH(i, 4) sums[r][c] = fmaf(xs[r][i], ws[i], sums[r][c]);
                }
            }
            __syncthreads();
        }
    }

    // The sums leave the registers, so that the epilogue can walk them along rows: for shared
    // memory, or for scratch memory if other blocks have the rest of the depth.
    DEVICE float* landing(unsigned char* scratch, int block_floats) const {
        return splits == 1 ? (float*)shared : (float*)scratch + COUNTERS + blockIdx.x * block_floats;
    }

    DEVICE void land(float* to, const Sums& sums) const {
        EACH(r, OWN_ROWS) if (own_row(r) < rows.count) {
            EACH(c, OWN_COLUMNS / 2) write_run<2>(to + own_row(r) * PITCH + own_column(2 * c), sums[r] + 2 * c);
        }
    }

    // Whether the tile's sums have all landed. Only the last of its blocks finds that they have.
    DEVICE bool complete(unsigned char* scratch) const {
        __syncthreads();
        if (splits == 1) return true;
        return __syncthreads_or(threadIdx.x == 0 && arrive((int*)scratch + blockIdx.x - split * apart) == splits - 1);
    }

    // For the epilogue, where eight lanes share a row. The order of the sum is fixed, and so its bits.
    DEVICE void total(float* to, const float* landed, int block_floats, int r) const {
        const float* from = landed - split * apart * block_floats + r * PITCH + threadIdx.x % 8 * 4;
        EACH(i, COLUMNS / 8) to[i] = 0;
        constexpr int TOGETHER = 512 / COLUMNS;  // parts whose loads are on their way at once
#pragma unroll 1
        for (int first = 0; first < splits; first += TOGETHER) {
            float parts[TOGETHER][COLUMNS / 8] = {};
            EACH(part, TOGETHER) if (first + part < splits) {
                EACH(c, COLUMNS / 32) read_run<4>(parts[part] + 4 * c, from + (first + part) * apart * block_floats + 32 * c);
            }
            EACH(part, TOGETHER) EACH(i, COLUMNS / 8) to[i] += parts[part][i];
        }
    }
};
