// One row of activations times a few rows of weights, at the speed of memory.

// Activations wait in shared memory, with a gap after every 32 so that no two lanes share a bank.
constexpr DEVICE int spaced(int k) { return k + k / 32 * 4; }

// Sum each of COUNT values over 2 * STEP lanes. While a lane has several, it hands half of them to
// its partner at each step, so that the work halves too.
template <int COUNT, int STEP> DEVICE void sum_and_spread(float* sums) {
    if constexpr (STEP > 0) {
        if constexpr (COUNT > 1) {
            const bool upper = threadIdx.x & STEP;
            EACH(i, COUNT / 2) {
                const float kept = upper ? sums[i + COUNT / 2] : sums[i];
                const float given = upper ? sums[i] : sums[i + COUNT / 2];
                sums[i] = kept + __shfl_xor_sync(~0u, given, STEP);
            }
        } else {
            sums[0] += __shfl_xor_sync(~0u, sums[0], STEP);
        }
        sum_and_spread<ceil_div(COUNT, 2), STEP / 2>(sums);
    }
}

// Teams of LANES threads each take COLUMNS of the WIDTH rows of weights, a piece for each lane and
// trip. The weights of AHEAD trips are in registers at once. With IN_BYTES, activations are rounded.
template <class Weights, int WIDTH, int DEPTH, int LANES, int COLUMNS, int AHEAD, bool IN_BYTES = false>
struct Matvec {
    static constexpr int PIECE = Weights::PIECE, PIECES = ceil_div(DEPTH, PIECE);
    static constexpr int TRIPS = ceil_div(PIECES, LANES), WARPS = ceil_div(LANES, 32);

    typename Weights::Buffer buffer;
    index starts[COLUMNS];
    typename Weights::Raw raw[AHEAD][COLUMNS];

    DEVICE void start(typename Weights::Buffer weights, index offset, index stride, index first_column) {
        buffer = weights;
        const index own = first_column + threadIdx.x / LANES * COLUMNS;
        EACH(c, COLUMNS) starts[c] = offset + min(own + c, (index)WIDTH - 1) * stride;
        fetch(0);
    }

    static DEVICE int depth_of(int trip) { return (trip * LANES + threadIdx.x % LANES) * PIECE; }

    DEVICE void fetch(int first_trip) {
        EACH(c, COLUMNS) EACH(trip, AHEAD) {
            const int k = min(depth_of(first_trip + trip), (PIECES - 1) * PIECE);
            raw[trip][c] = Weights::fetch(buffer, starts[c] + k, DEPTH - k);
        }
    }

    // `read(x, k)` gives the PIECE activations from k, with zeros past the depth.
    template <class Read> DEVICE void multiply(float* partials, Read read) {
        float sums[COLUMNS] = {};
        for (int first_trip = 0; first_trip < TRIPS; first_trip += AHEAD) {
            if (first_trip) fetch(first_trip);
            EACH(trip, AHEAD) if (depth_of(first_trip + trip) < DEPTH) {
                float x[PIECE];
                read(x, depth_of(first_trip + trip));
                accumulate(sums, raw[trip], x);
            }
        }
        constexpr int SHARING = least(LANES, 32), KEPT = ceil_div(COLUMNS, SHARING);
        constexpr int COPIES = ceil_div(SHARING, COLUMNS);
        sum_and_spread<COLUMNS, SHARING / 2>(sums);
        const int column = threadIdx.x / LANES * COLUMNS + threadIdx.x % SHARING / COPIES * KEPT;
        if (threadIdx.x % COPIES == 0) {
            EACH(i, KEPT) partials[(column + i) * WARPS + threadIdx.x % LANES / 32] = sums[i];
        }
    }

    DEVICE void multiply_shared(float* partials, const float* activations) {
        multiply(partials, [=](float* x, int k) { read_run<PIECE>(x, activations + spaced(k)); });
    }

    template <bool ALIGNED> DEVICE void multiply_global(float* partials, const float* activations) {
        multiply(partials, [=](float* x, int k) {
            if constexpr (ALIGNED) read_run<PIECE>(x, activations + k);
            else { EACH(i, PIECE) x[i] = k + i < DEPTH ? activations[k + i] : 0.0f; }
        });
    }

    static DEVICE void accumulate(float* sums, const typename Weights::Raw* pieces, const float* x) {
        if constexpr (IN_BYTES) {
            const Bytes bytes(x);
            EACH(c, COLUMNS) sums[c] += Weights::dot(pieces[c], bytes);
        } else {
            EACH(c, COLUMNS) {
                float w[PIECE];
                Weights::unpack(pieces[c], w);
                EACH(i, PIECE) sums[c] = fmaf(w[i], x[i], sums[c]);
            }
        }
    }

    // After a barrier: the result of one of the block's columns.
    static DEVICE float result(const float* partials, int column) {
        float total = 0;
        EACH(warp, WARPS) total += partials[column * WARPS + warp];
        return total;
    }
};
