// Flash attention's two matmuls with mma.sync. A warp without queries SKIPS them.
struct Cores {
    static constexpr bool SKIPS = true;
    typedef float Sums[VALUES / 2];

    static DEVICE void score(Scores& scores, QueryTile queries, KeyTile keys) {
        const int lane = threadIdx.x % 32;
        EACH(i, KEYS / 2) scores[i] = 0;
        EACH(k, SIZE / 16) {
            word a[4], b[4];
            ldmatrix(a, queries.at(threadIdx.x % 128 / 32 * 16 + lane % 16, 16 * k + lane / 16 * 8));
            EACH(n, KEYS / 16) {
                ldmatrix(b, keys.at(16 * n + lane / 16 * 8 + lane % 8, 16 * k + lane / 8 % 2 * 8));
                EACH(j, 2) mma_sync<false>(scores + 8 * n + 4 * j, scores + 8 * n + 4 * j + 2, a, b + 2 * j);
            }
        }
    }

    static DEVICE void add(Sums& sums, Weights& weights, ValueTile values) {
        const int lane = threadIdx.x % 32;
        EACH(k, KEYS / 16) EACH(n, VALUES / 16) {
            word b[4];
            ldmatrix_trans(b, values.at(16 * k + lane % 16, 16 * n + lane / 16 * 8));
            EACH(j, 2) mma_sync<false>(sums + 8 * n + 4 * j, sums + 8 * n + 4 * j + 2, weights[k], b + 2 * j);
        }
    }

    template <int PENDING, int N> static DEVICE void wait(float (&)[N]) { __syncwarp(); }
    static DEVICE void publish() {}
    template <bool CONSUMER> static DEVICE void take_registers() {}
};
