// One row of activations times a few rows of weights, at the speed of memory.

// Activations wait in shared memory, with a gap after every 32 so that no two lanes share a bank.
constexpr DEVICE int spaced(int k) { return k + k / 32 * 4; }

// A row of activations that is in memory already. Loading comes apart from sharing, so that several
// rows are on their way together.
template <int DEPTH> struct Row {
    static constexpr int REACH = ceil_div(DEPTH, 32) * 32, OWN = ceil_div(REACH, THREADS);
    float values[OWN];

    static DEVICE int depth_of(int i) { return i * THREADS + threadIdx.x; }

    DEVICE Row(const float* x) { EACH(i, OWN) values[i] = depth_of(i) < DEPTH ? x[depth_of(i)] : 0.0f; }

    DEVICE void share(float* room) const {
        EACH(i, OWN) if (depth_of(i) < REACH) room[spaced(depth_of(i))] = values[i];
    }
};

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

// COLUMNS of the WIDTH rows of weights, shared among teams of LANES threads. A lane takes one piece
// of each row in a trip, and BATCH rows make a unit. STAGES units are on their way into shared
// memory at any time, from before the wait; with none, weights are read where they lie.
// If that leaves only a few units, HELD of them wait in registers.
// `Activations` are floats, or `Bytes` for quantised weights.
template <class Weights, class Activations, int WIDTH, int DEPTH, int COLUMNS, int LANES, int BATCH, int STAGES, int HELD, int PACE>
struct Matvec {
    static constexpr int PIECE = Weights::PIECE, TRIPS = ceil_div(DEPTH, LANES * PIECE);
    static constexpr int TEAMS = THREADS / LANES, WARPS = ceil_div(LANES, 32);
    static constexpr int BATCHES = ceil_div(COLUMNS, TEAMS * BATCH), UNITS = TRIPS * BATCHES;
    static constexpr bool ALL_STAGED = STAGES + HELD >= UNITS;

    word* ring;
    float* partials;  // one for each column and warp of its team
    typename Weights::Buffer buffer;
    index offset, stride;
    int columns;
    typename Weights::Raw held[HELD ? HELD : 1][BATCH];

    static DEVICE int column(int batch, int c) { return (batch * BATCH + c) * TEAMS + threadIdx.x / LANES; }
    static DEVICE int depth_of(int trip) { return (trip * LANES + threadIdx.x % LANES) * PIECE; }
    static DEVICE bool within(int k) { return DEPTH % (LANES * PIECE) == 0 || k < DEPTH; }

    template <Move MOVE> DEVICE auto move(word unit, int c) const {
        const int own = column(unit % BATCHES, c), k = depth_of(unit / BATCHES);
        word* const slot = ring + (unit % (STAGES ? STAGES : 1) * BATCH + c) * (Weights::RAW_WORDS * THREADS);
        const index at = offset + (MOVE == FETCH ? min(own, columns - 1) : own) * stride + k;
        return Weights::template move<MOVE>(buffer, at, DEPTH - k, slot);
    }

    // While the kernel before runs, only PACE pieces are in flight, unless that is 0. More would come
    // no sooner, and the loads that it is waiting for would queue behind them. The first warp goes
    // ahead to the wait, and gives the Signal that the others can hurry.
    template <bool EARLY> DEVICE void stage(word unit) const {
        const bool present = unit < UNITS && within(depth_of(unit / BATCHES));
        EACH(c, BATCH) {
            if constexpr (EARLY && PACE > 0) { if (threadIdx.x >= 32 && !Signal::given()) await_copies<PACE - 1>(); }
            if (present && column(unit % BATCHES, c) < columns) move<STAGE>(unit, c);
            if (EARLY || c == BATCH - 1) commit_copies();
        }
    }

    template <bool EARLY> DEVICE void start(typename Weights::Buffer weights, index first, index row_stride, index first_column) {
        buffer = weights, stride = row_stride, offset = first + first_column * stride;
        columns = min((index)COLUMNS, WIDTH - first_column);
        EACH(unit, STAGES) stage<EARLY>(unit);
        EACH(i, HELD) if (within(depth_of((STAGES + i) / BATCHES))) { EACH(c, BATCH) held[i][c] = move<FETCH>(STAGES + i, c); }
    }

    DEVICE void multiply(const Activations* activations) const {
        if constexpr (ALL_STAGED) await_copies<0>();
        float sums[BATCH] = {};
#pragma unroll (ALL_STAGED ? TRIPS : 1)
        for (int trip = 0; trip < TRIPS; ++trip) {
            const bool present = within(depth_of(trip));
            const auto x = piece(activations, present ? depth_of(trip) : 0);
#pragma unroll (ALL_STAGED ? BATCHES : 1)
            for (int batch = 0; batch < BATCHES; ++batch) {
                const word unit = trip * BATCHES + batch;
                if constexpr (STAGES > 0 && !ALL_STAGED) await_copies<STAGES - 1>();
                if (present) {
                    typename Weights::Raw raw[BATCH];
                    EACH(c, BATCH) raw[c] = HELD && unit >= STAGES ? held[unit - STAGES][c] : move<STAGES ? COLLECT : FETCH>(unit, c);
                    EACH(c, BATCH) sums[c] = dot(raw[c], x, sums[c]);
                }
                if constexpr (STAGES > 0 && !ALL_STAGED) stage<false>(unit + STAGES);
                if (BATCHES > 1 || trip == TRIPS - 1) hand_in(sums, batch, BATCHES > 1 && trip > 0);
            }
        }
    }

    DEVICE void hand_in(float* sums, int batch, bool adds) const {
        constexpr int SHARING = least(LANES, 32), KEPT = ceil_div(BATCH, SHARING), COPIES = ceil_div(SHARING, BATCH);
        sum_and_spread<BATCH, SHARING / 2>(sums);
        EACH(i, KEPT) {
            const int own = column(batch, threadIdx.x % SHARING / COPIES * KEPT + i);
            float& partial = partials[threadIdx.x % LANES / 32 * COLUMNS + own];
            if (threadIdx.x % COPIES == 0 && own < COLUMNS) partial = adds ? partial + sums[i] : sums[i];
        }
        EACH(c, BATCH) sums[c] = 0;
    }

    static DEVICE Bytes piece(const Bytes* row, int k) { return row[k / 32]; }
    static DEVICE auto piece(const float* row, int k) { return *(const Pack<float, PIECE>*)(row + spaced(k)); }

    static DEVICE float dot(const typename Weights::Raw& raw, const Bytes& x, float sum) {
        return sum + Weights::dot(raw, x);
    }

    static DEVICE float dot(const typename Weights::Raw& raw, const Pack<float, PIECE>& x, float sum) {
        float w[PIECE];
        Weights::unpack(raw, w);
        float own = w[0] * x.at[0];  // apart from the sum, so that pieces need not wait for each other
        EACH(i, PIECE - 1) own = fmaf(w[i + 1], x.at[i + 1], own);
        return sum + own;
    }

    // After a barrier: the result of one of the block's columns.
    DEVICE float result(int column) const {
        float total = 0;
        EACH(warp, WARPS) total += partials[warp * COLUMNS + column];
        return total;
    }
};
