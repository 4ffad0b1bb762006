// One row of activations times COLUMNS rows of weights in panels. It reads only the weights whose activations
// are not zero, and so can prefetch none. Each warp lists those activations in CHUNK values of K at a time.
// Zero times an infinite weight is NaN, so such weights take no SKIPS.
template <class Weights, int WIDTH, int K, int COLUMNS, int CHUNK, bool SKIPS> struct SparseMatvec {
    static constexpr int WARPS = THREADS / 32, LANES = COLUMNS / 8, TOGETHER = 32 / LANES, BATCH = 8, COPY_GROUPS = 0, UNITS = 0;
    typedef typename Weights::Across Across;

    unsigned short* lists;
    float* partials;  // one for each column and warp
    typename Weights::Buffer weights;

    template <int> DEVICE void start(typename Weights::Buffer buffer, index, index, index first_column, bool) {
        weights = buffer + Weights::offset(min(first_column + (int)threadIdx.x % LANES * 8, (index)WIDTH - 8));
    }

    DEVICE void resume() const {}

    template <int> DEVICE void multiply(const float* x) const {
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        unsigned short* const list = lists + warp * CHUNK;
        float sums[8] = {};
#pragma unroll 1
        for (int first = warp * CHUNK; first < K; first += WARPS * CHUNK) {
            int count = 0;
            EACH(i, CHUNK / 32) {
                const int k = first + 32 * i + lane;
                const bool kept = (K % CHUNK == 0 || k < K) && (!SKIPS || x[bank_padded(first) + 36 * i + lane] != 0);
                const word votes = __ballot_sync(~0u, kept);
                if (kept) list[count + __popc(votes & (1u << lane) - 1)] = k;
                count += __popc(votes);
            }
            __syncwarp();
#pragma unroll 1
            for (int done = lane / LANES; done < count; done += BATCH * TOGETHER) {
                typename Across::Raw raw[BATCH] = {};
                float factors[BATCH] = {};
                EACH(b, BATCH) if (done + b * TOGETHER < count) {
                    const int k = list[done + b * TOGETHER];
                    raw[b] = Across::template move<FETCH>(weights, k * Weights::PANEL, 8);
                    factors[b] = x[bank_padded(k)];
                }
                EACH(b, BATCH) {
                    float w[8];
                    Across::unpack(raw[b], w);
                    EACH(i, 8) sums[i] = fmaf(w[i], factors[b], sums[i]);
                }
            }
            __syncwarp();
        }
        EACH(i, 8) for (int distance = 16; distance >= LANES; distance /= 2) sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
        if (lane < LANES) { EACH(half, 2) write_vector<4>(partials + warp * COLUMNS + 8 * lane + 4 * half, sums + 4 * half); }
    }

    DEVICE float result(int column) const {
        float total = 0;
        EACH(warp, WARPS) total += partials[warp * COLUMNS + column];
        return total;
    }
};
