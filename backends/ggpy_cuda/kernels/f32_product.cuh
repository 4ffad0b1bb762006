// A tile's matmul in f32, without tensor cores. The warps lie two along the rows. A thread holds pairs of
// columns, eight apart, in rows eight apart.
template <class Tile, class Weights, int K> struct F32Product {
    static constexpr int ROWS = Tile::ROWS, COLUMNS = Tile::COLUMNS, WARP_COLUMNS = COLUMNS * 64 / THREADS;
    static constexpr int OWN_ROWS = ROWS / 16, OWN_COLUMNS = WARP_COLUMNS / 4;
    static constexpr int K_TILE = 32, LINE = K_TILE + 4, K_ITERATIONS = ceil_div(K, K_TILE);
    static constexpr int FRAGMENT = Weights::FRAGMENT, FRAGMENTS = K_TILE / FRAGMENT;

    typename Weights::Buffer weights;
    index offset, stride;
    float sums[OWN_ROWS][OWN_COLUMNS];

    static DEVICE int own_row(int r) { return threadIdx.x / 32 % 2 * (ROWS / 2) + r * 8 + threadIdx.x % 32 / 4; }
    static DEVICE int own_column(int c) { return threadIdx.x / 64 * WARP_COLUMNS + c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2; }

    // Rows of `x` are padded with zeros to a multiple of 64.
    DEVICE void multiply(const Tile& tile, const float* x) {
        float* const a = (float*)shared;
        float* const b = a + ROWS * LINE;
        const int end = tile.first_of(K_ITERATIONS, tile.split + 1) * K_TILE;
        pdl_wait();
        for (int k = tile.first_of(K_ITERATIONS, tile.split) * K_TILE; k < end; k += K_TILE) {
            for (int at = threadIdx.x; at < ROWS * K_TILE; at += THREADS) {
                a[at / K_TILE * LINE + at % K_TILE] = x[(int64)tile.rows[at / K_TILE] * (ceil_div(K, 64) * 64) + k + at % K_TILE];
            }
            for (int at = threadIdx.x; at < COLUMNS * FRAGMENTS; at += THREADS) {
                const int column = at / FRAGMENTS, own_k = k + at % FRAGMENTS * FRAGMENT;
                float w[FRAGMENT] = {};
                if (own_k < K && (Tile::WIDTH % COLUMNS == 0 || tile.first_column + column < Tile::WIDTH)) {
                    const index place = offset + (tile.first_column + column) * stride + own_k;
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

    DEVICE void stage_sums(const Tile& tile, float* to) const {
        EACH(r, OWN_ROWS) if (own_row(r) < tile.rows.count) {
            EACH(c, OWN_COLUMNS / 2) write_vector<2>(to + Tile::staged_row(own_row(r)) + own_column(2 * c), sums[r] + 2 * c);
        }
    }
};
