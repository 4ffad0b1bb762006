// A tile's matmul on tensor cores. Each step takes a line of 128 bytes from each row and column,
// and STAGES steps are in shared memory or on their way.

// Where 8 values of a line lie. They are rotated, so that 8 lines fill all banks. A warpgroup's
// instructions expect this very layout, from a multiple of 1,024 bytes.
DEVICE unsigned char* place(unsigned char* lines, int line, int eighth) {
    return lines + line * 128 + (eighth ^ line % 8) * 16;
}

// Two ways to add the product of quarter `ka` of the lines `a` and quarter `kb` of the lines `b`.
template <class Tile, bool BFLOAT> struct ByWarps {
    static constexpr int LAG = 0;

    static DEVICE void begin() {}

    static DEVICE void multiply(typename Tile::Sums& sums, unsigned char* a, int ka, unsigned char* b, int kb) {
        const int lane = threadIdx.x % 32, b_line = Tile::warp_column() + lane / 16 * 8 + lane % 8;
        word left[4], right[Tile::OWN_COLUMNS];
        EACH(n, Tile::WARP_COLUMNS / 16) load_fragments(right + 4 * n, place(b, b_line + 16 * n, 2 * kb + lane / 8 % 2));
        EACH(m, Tile::WARP_ROWS / 16) {
            load_fragments(left, place(a, Tile::warp_row() + lane % 16 + 16 * m, 2 * ka + lane / 16));
            EACH(n, Tile::WARP_COLUMNS / 8) {
                multiply_fragments<BFLOAT>(sums[2 * m] + 2 * n, sums[2 * m + 1] + 2 * n, left, right + 2 * n);
            }
        }
    }

    static DEVICE void publish() {}
    static DEVICE void end() {}
    static DEVICE void finish(typename Tile::Sums&) {}
    static DEVICE void pin(typename Tile::Sums&) {}
};

#if __CUDA_ARCH__ == 900

// Defined in warpgroup.cu, for each width that a kernel uses.
template <int COLUMNS, bool BFLOAT> DEVICE void multiply_lines(float (&sums)[2][COLUMNS / 4], int64 a, int64 b);

// The tensor cores read shared memory by themselves, and run one step behind the threads.
template <class Tile, bool BFLOAT> struct ByWarpgroups {
    static constexpr int LAG = 1;

    // The address, the 1,024 bytes between groups of eight lines, and the rotation.
    static DEVICE int64 describe(unsigned char* lines, int line, int quarter) {
        return ((shared_address(lines) + line * 128) / 16 + 2 * quarter) | 1ll << 16 | 64ll << 32 | 1ll << 62;
    }

    static DEVICE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

    static DEVICE void multiply(typename Tile::Sums& sums, unsigned char* a, int ka, unsigned char* b, int kb) {
        multiply_lines<Tile::WARP_COLUMNS, BFLOAT>(
            sums, describe(a, Tile::warp_row() / 64 * 64, ka), describe(b, Tile::warp_column(), kb));
    }

    static DEVICE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

    static DEVICE void end() {
        asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 1;" ::: "memory");
    }

    static DEVICE void finish(typename Tile::Sums& sums) {
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        pin(sums);
    }

    // Keeps the compiler from moving work on the sums to where the tensor cores own them.
    static DEVICE void pin(typename Tile::Sums& sums) {
        EACH(r, 2) EACH(c, Tile::OWN_COLUMNS) asm volatile("" : "+f"(sums[r][c]) :: "memory");
    }
};

#endif

enum Route { COPIED, STAGED, FETCHED };  // as they are; or converted, from a slot or from memory

// T is f16 or bf16. bf16 is too coarse alone, so with 2 PASSES a line of activations holds 32
// values and what their rounding left out, and with 3 a line of weights does too.
template <class Tile, class Cores, class T, class Weights, int DEPTH, Route ROUTE, int PASSES, int STAGES, int PACE>
struct Pipeline {
    static constexpr int ROWS = Tile::ROWS, COLUMNS = Tile::COLUMNS, AHEAD = STAGES - 1 - Cores::LAG;
    static constexpr int STEP = PASSES == 1 ? 64 : 32, STEPS = ceil_div(DEPTH, STEP);
    static constexpr int PIECE = Weights::PIECE, PIECES = STEP / PIECE, OWN = ceil_div(COLUMNS * PIECES, THREADS);
    static constexpr int SLOT_BYTES = 4 * Weights::RAW_WORDS * THREADS;
    static constexpr int STAGE_BYTES = ROWS * 128 + (ROUTE == COPIED ? COLUMNS * 128 : ROUTE == STAGED ? OWN * SLOT_BYTES : 0);

    const Tile& tile;
    typename Weights::Buffer weights;
    index offset, stride;

    static DEVICE unsigned char* x_lines(word step) { return shared + step % STAGES * STAGE_BYTES; }
    static DEVICE word* slot(word step, int i) { return (word*)(x_lines(step) + ROWS * 128 + i * SLOT_BYTES); }

    static DEVICE unsigned char* weight_lines(word step) {
        if (ROUTE == COPIED) return x_lines(step) + ROWS * 128;
        return shared + STAGES * STAGE_BYTES + step % (2 + Cores::LAG) * (COLUMNS * 128);
    }

    // A thread's pieces of the weights. Columns and rows that are not there keep what shared memory
    // held, as nobody reads their results.
    static DEVICE int column(int i) { return i * (THREADS / PIECES) + threadIdx.x / PIECES; }
    static DEVICE int within() { return threadIdx.x % PIECES * PIECE; }
    static DEVICE bool deep_enough(int step) { return DEPTH % STEP == 0 || step * STEP + within() < DEPTH; }
    DEVICE bool has(int i) const { return (OWN * THREADS == COLUMNS * PIECES || column(i) < COLUMNS) && tile.has_column(column(i)); }
    DEVICE index at(int step, int i) const { return offset + (tile.first_column + column(i)) * stride + step * STEP + within(); }

    DEVICE void start_weights(int step) const {
        const bool present = deep_enough(step);
        EACH(i, OWN) if (has(i)) {
            if constexpr (ROUTE == COPIED) {
                start_copy(place(weight_lines(step), column(i), within() / 8), weights + (present ? at(step, i) : offset), present);
            } else if constexpr (ROUTE == STAGED) {
                if (present) Weights::template move<STAGE>(weights, at(step, i), PIECE, slot(step, i));
            }
        }
    }

    DEVICE void convert(int step) const {
        EACH(i, OWN) if (has(i)) {
            float w[PIECE] = {};
            if (deep_enough(step)) {
                const int left = DEPTH - step * STEP - within();
                Weights::unpack(Weights::template move<ROUTE == STAGED ? COLLECT : FETCH>(weights, at(step, i), left, slot(step, i)), w);
            }
            const auto to = [&](int eighth) { return (T*)place(weight_lines(step), column(i), within() / 8 + eighth); };
            if constexpr (PASSES == 3) write_parts<8>(to(0), to(4), w);
            else { EACH(j, PIECE / 8) write_run<8>(to(j), w + 8 * j); }
        }
    }

    DEVICE void multiply(typename Tile::Sums& sums, const T* x) const {
        const int first = tile.first_of(STEPS, tile.split), end = tile.first_of(STEPS, tile.split + 1);
        for (int step = first; step < min(first + AHEAD, end); ++step) {
            await_copies<PACE - 1>();  // as in a matvec, so as not to hold up the running kernel
            start_weights(step);
            commit_copies();
        }
        wait_for_earlier_steps();
        if (first >= end) return;
        const T* lines[ROWS / 32];
        EACH(i, ROWS / 32) {
            lines[i] = x + (int64)tile.rows[32 * i + threadIdx.x / 8] * (ceil_div(DEPTH, 64) * 64 * 64 / STEP) + threadIdx.x % 8 * 8;
        }
        const auto start_x = [&](int step) {
            EACH(i, ROWS / 32) if (const int line = 32 * i + threadIdx.x / 8; line < tile.rows.count) {
                start_copy(place(x_lines(step), line, threadIdx.x % 8), lines[i] + step * 64, true);
            }
        };
        for (int step = first; step < first + AHEAD; ++step) {
            if (step < end) start_x(step);
            commit_copies();
        }
        Cores::pin(sums);
#pragma unroll 1
        for (int step = first; step < end; ++step) {
            await_copies<AHEAD - 1>();
            if constexpr (ROUTE != COPIED) convert(step);
            Cores::publish();
            __syncthreads();
            if (step + AHEAD < end) start_x(step + AHEAD), start_weights(step + AHEAD);
            commit_copies();
            unsigned char *const a = x_lines(step), *const b = weight_lines(step);
            Cores::begin();
            EACH(k, STEP / 16) {
                Cores::multiply(sums, a, k, b, k);
                if constexpr (PASSES > 1) Cores::multiply(sums, a, k + 2, b, k);
                if constexpr (PASSES > 2) Cores::multiply(sums, a, k, b, k + 2);
            }
            Cores::end();
        }
        Cores::finish(sums);
        __syncthreads();
    }
};
