// A few rows of activations times a few rows of weights, at the speed of memory.

// Activations in shared memory are padded after every 32, to avoid bank conflicts.
constexpr DEVICE int bank_padded(int k) { return k + k / 32 * 4; }

// One of several rows of K activations in shared memory.
template <int K, class T> DEVICE T* row_of(T* rows, int r) { return rows + r * ceil_div(K, 32) * (sizeof(T) == 4 ? 36 : 1); }

// A row of activations in global memory. Loading it is separate from storing it to shared memory, so that the
// loads of several rows overlap.
template <int K> struct Row {
    static constexpr int PADDED_K = ceil_div(K, 32) * 32, OWN = ceil_div(PADDED_K, THREADS);
    float values[OWN];

    static DEVICE int k_of(int i) { return i * THREADS + threadIdx.x; }

    DEVICE Row(const float* x) { EACH(i, OWN) values[i] = k_of(i) < K ? x[k_of(i)] : 0.0f; }

    DEVICE void share(float* space) const {
        EACH(i, OWN) if (k_of(i) < PADDED_K) space[bank_padded(k_of(i))] = values[i];
    }
};

// Sums each of COUNT values over 2 * DISTANCE lanes. While a lane has several, it passes half of them to its
// partner in each round, so that the work halves too.
template <int COUNT, int DISTANCE> DEVICE void reduce_scatter(float* sums) {
    if constexpr (DISTANCE > 0) {
        if constexpr (COUNT > 1) {
            const bool upper = threadIdx.x & DISTANCE;
            EACH(i, COUNT / 2) {
                const float kept = upper ? sums[i + COUNT / 2] : sums[i];
                const float given = upper ? sums[i] : sums[i + COUNT / 2];
                sums[i] = kept + __shfl_xor_sync(~0u, given, DISTANCE);
            }
        } else {
            sums[0] += __shfl_xor_sync(~0u, sums[0], DISTANCE);
        }
        reduce_scatter<ceil_div(COUNT, 2), DISTANCE / 2>(sums);
    }
}

// COLUMNS of the WIDTH rows of weights, divided among thread groups of LANES threads. In each K iteration a
// lane reads one fragment of each row, and BATCH rows make a unit. A ring buffer in shared memory holds
// STAGES units, and starts to fill before the PDL wait; with no stages, weights are read from global memory.
// If only a few units do not fit, HELD of them are prefetched to registers. `Activations` is float, or
// `Q8Activations` for quantised weights. Each fragment is decoded once, for all ROWS of them.
template <class Weights, class Activations, int ROWS, int WIDTH, int K, int COLUMNS, int LANES, int BATCH, int STAGES, int HELD, int THROTTLE>
struct Matvec {
    static constexpr int FRAGMENT = Weights::FRAGMENT, K_ITERATIONS = ceil_div(K, LANES * FRAGMENT);
    static constexpr int THREAD_GROUPS = THREADS / LANES, WARPS = ceil_div(LANES, 32);
    static constexpr int BATCHES = ceil_div(COLUMNS, THREAD_GROUPS * BATCH), UNITS = K_ITERATIONS * BATCHES;
    static constexpr bool ALL_STAGED = STAGES + HELD >= UNITS, REFILLS = STAGES > 0 && !ALL_STAGED;
    static constexpr bool UNROLLS = ALL_STAGED && (HELD || ROWS == 1);  // more code would take longer to fetch than to run
    static constexpr int COPY_GROUPS = STAGES * BATCH;

    word* ring;
    float* partials;  // one for each row, column and warp of its thread group
    const word* codebook;  // in shared memory, if Q8 activations meet weights that have one
    typename Weights::Buffer buffer;
    index offset, stride;
    int columns, started;
    typename Weights::Raw held[HELD ? HELD : 1][BATCH];

    static DEVICE int column(int batch, int c) { return (batch * BATCH + c) * THREAD_GROUPS + threadIdx.x / LANES; }
    static DEVICE int k_of(int iteration) { return (iteration * LANES + threadIdx.x % LANES) * FRAGMENT; }
    static DEVICE bool within(int k) { return K % (LANES * FRAGMENT) == 0 || k < K; }

    DEVICE bool has(int batch, int c) const { return (WIDTH % COLUMNS == 0 && COLUMNS % (THREAD_GROUPS * BATCH) == 0) || column(batch, c) < columns; }

    DEVICE auto fetch(int iteration, int batch, int c) const {
        const int k = k_of(iteration);
        return Weights::template move<FETCH>(buffer, offset + min(column(batch, c), columns - 1) * stride + k, K - k);
    }

    template <Move MOVE> DEVICE auto move(word stage, int iteration, int batch, int c) const {
        const index rows_apart = THREAD_GROUPS * (stride / Weights::BLOCK);
        const index further = batch * BATCH * rows_apart + iteration * (LANES * FRAGMENT / Weights::BLOCK);
        word* const slot = (word*)((char*)ring + opaque(stage * (4 * BATCH * Weights::SLOT_WORDS))) + c * Weights::SLOT_WORDS;
        return Weights::template move<MOVE>(buffer, offset + column(0, 0) * stride + k_of(0), FRAGMENT, slot, {(int64)natural(further), (int64)c * rows_apart});
    }

    // Each fragment is a group of copies in the first pass round the ring, and each unit is one after that.
    template <bool FIRST_PASS> DEVICE void fill(word stage, int iteration, int batch, bool throttled = false) const {
        const bool present = iteration < K_ITERATIONS && within(k_of(iteration));
        EACH(c, BATCH) {
            if constexpr (THROTTLE > 0) { if (throttled && !Signal::given()) cp_async_wait<THROTTLE - 1>(); }
            if (present && has(batch, c)) move<STAGE>(stage, iteration, batch, c);
            if (FIRST_PASS || c == BATCH - 1) cp_async_commit();
        }
    }

    // While the previous kernel runs, only THROTTLE fragments are in flight, unless that is 0. More would arrive no
    // sooner, and would delay that kernel's loads. The first warp goes on to the PDL wait, and then gives the Signal.
    // From then on, or if the block `has_waited`, only the FIRST units go ahead of the prologue's loads, which would
    // queue behind the rest. `resume` starts those.
    template <int FIRST> DEVICE void start(typename Weights::Buffer weights, index first, index row_stride, index first_column, bool has_waited) {
        buffer = weights, stride = row_stride, offset = first + first_column * stride;
        columns = WIDTH % COLUMNS ? min((index)COLUMNS, WIDTH - first_column) : COLUMNS;
        const bool throttled = !has_waited && threadIdx.x >= 32;
        started = 0;
        EACH(unit, STAGES) {
            if (THROTTLE > 0 && unit >= FIRST && (has_waited || (throttled && Signal::given()))) break;
            fill<true>(unit, unit / BATCHES, unit % BATCHES, throttled), ++started;
        }
        EACH(i, HELD) if (const int unit = STAGES + i; within(k_of(unit / BATCHES))) { EACH(c, BATCH) held[i][c] = fetch(unit / BATCHES, unit % BATCHES, c); }
    }

    DEVICE void resume() const {
#pragma unroll 1
        for (int unit = started; unit < STAGES; ++unit) fill<true>(unit, unit / BATCHES, unit % BATCHES);
    }

    // For one of the stages that `start` and `resume` filled, after which other matmuls started OTHERS groups.
    template <int OTHERS, int LATER = STAGES - 1> static DEVICE void wait_for_stage(word stage) {
        if (stage == STAGES - 1 - LATER) cp_async_wait<LATER * BATCH + OTHERS + REFILLS * (STAGES - 1 - LATER)>();
        else if constexpr (LATER > 0) wait_for_stage<OTHERS, LATER - 1>(stage);
    }

    template <int OTHERS = 0> DEVICE void multiply(const Activations* activations) const {
        float sums[ROWS * BATCH] = {};
        word stage = 0;
#pragma unroll (UNROLLS ? K_ITERATIONS : 1)
        for (int iteration = 0; iteration < K_ITERATIONS; ++iteration) {
            const bool present = within(k_of(iteration));
            const auto first = fragment(activations, 0, present ? k_of(iteration) : 0);
#pragma unroll (UNROLLS ? BATCHES : 1)
            for (int batch = 0; batch < BATCHES; ++batch) {
                if constexpr (STAGES > 0) {
                    if (REFILLS && (UNITS > 3 * STAGES || iteration * BATCHES + batch >= STAGES)) cp_async_wait<STAGES - 1>();
                    else wait_for_stage<OTHERS>(stage);
                }
                if constexpr (STAGES > 0 && Weights::TOGETHER) __syncwarp();
                if (present) {
                    typename Weights::Raw raw[BATCH];
                    EACH(c, BATCH) {
                        if (HELD && stage >= STAGES) raw[c] = held[stage - STAGES][c];
                        else raw[c] = STAGES ? move<COLLECT>(stage, iteration, batch, c) : fetch(iteration, batch, c);
                    }
                    if constexpr (ROWS == 1) {
                        EACH(c, BATCH) sums[c] = dot(decode(raw[c], first), first, sums[c]);
                    } else {
                        decltype(decode(raw[0], first)) w[BATCH];
                        EACH(c, BATCH) w[c] = decode(raw[c], first);
                        EACH(r, ROWS) {
                            const auto x = fragment(activations, r, k_of(iteration));
                            EACH(c, BATCH) sums[r * BATCH + c] = dot(w[c], x, sums[r * BATCH + c]);
                        }
                    }
                }
                if constexpr (REFILLS) {
                    if constexpr (Weights::TOGETHER) __syncwarp();
                    const bool wraps = batch + STAGES % BATCHES >= BATCHES;
                    fill<false>(stage, iteration + STAGES / BATCHES + wraps, batch + STAGES % BATCHES - wraps * BATCHES);
                }
                stage = REFILLS && stage == STAGES - 1 ? 0 : stage + 1;
                if (BATCHES > 1 || iteration == K_ITERATIONS - 1) store_partials(sums, batch, BATCHES > 1 && iteration > 0);
            }
        }
    }

    DEVICE void store_partials(float* sums, int batch, bool adds) const {
        constexpr int COUNT = ROWS * BATCH, SHARING = least(LANES, 32), KEPT = ceil_div(COUNT, SHARING), COPIES = ceil_div(SHARING, COUNT);
        reduce_scatter<COUNT, SHARING / 2>(sums);
        EACH(i, KEPT) {
            const word which = threadIdx.x % SHARING / COPIES * KEPT + i;
            const int own = column(batch, which % BATCH);
            float& partial = partials[(threadIdx.x % LANES / 32 * ROWS + which / BATCH) * COLUMNS + own];
            if (threadIdx.x % COPIES == 0 && own < COLUMNS) partial = adds ? partial + sums[i] : sums[i];
        }
        EACH(c, COUNT) sums[c] = 0;
    }

    typedef Pack<float, FRAGMENT> Values;

    static DEVICE Q8Activations fragment(const Q8Activations* rows, int r, int k) { return row_of<K>(rows, r)[k / 32]; }
    static DEVICE Values fragment(const float* rows, int r, int k) { return *(const Values*)(row_of<K>(rows, r) + bank_padded(k)); }

    // The second argument picks the form that such activations need.
    DEVICE Group decode(const typename Weights::Raw& raw, const Q8Activations&) const { return Weights::decode(raw, codebook); }

    static DEVICE Values decode(const typename Weights::Raw& raw, const Values&) {
        Values w;
        Weights::unpack(raw, w.at);
        return w;
    }

    static DEVICE float dot(const Group& w, const Q8Activations& x, float sum) { return sum + Weights::dot(w, x); }

    static DEVICE float dot(const Values& w, const Values& x, float sum) {
        float own = w.at[0] * x.at[0];  // apart from the sum, so that fragments need not wait for each other
        EACH(i, FRAGMENT - 1) own = fmaf(w.at[i + 1], x.at[i + 1], own);
        return sum + own;
    }

    // After a barrier: one of the block's results, row after row.
    DEVICE float result(int at) const {
        float total = 0;
        EACH(warp, WARPS) total += partials[warp * ROWS * COLUMNS + at];
        return total;
    }
};
