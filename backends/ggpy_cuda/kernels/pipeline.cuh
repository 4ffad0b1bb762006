// A tile's main loop on tensor cores. Each K iteration takes a line of 128 bytes from each row and column,
// through a pipeline of STAGES stages in shared memory.

// The address of 8 values of a line, with the 128-byte swizzle, which avoids bank conflicts. wgmma expects
// this layout, aligned to 1,024 bytes.
DEVICE unsigned char* swizzled(unsigned char* lines, int line, int eighth) {
    return lines + line * 128 + (eighth ^ line % 8) * 16;
}

// mma.sync or wgmma adds the product of quarter `ka` of the lines `a` and quarter `kb` of the lines `b`.
template <class Tile, bool BFLOAT> struct MmaSync {
    static constexpr int LAG = 0;

    static DEVICE void begin() {}

    static DEVICE void multiply(typename Tile::Sums& sums, unsigned char* a, int ka, unsigned char* b, int kb) {
        const int lane = threadIdx.x % 32, b_line = Tile::warp_column() + lane / 16 * 8 + lane % 8;
        word left[4], right[Tile::OWN_COLUMNS];
        EACH(n, Tile::WARP_COLUMNS / 16) ldmatrix(right + 4 * n, swizzled(b, b_line + 16 * n, 2 * kb + lane / 8 % 2));
        EACH(m, Tile::WARP_ROWS / 16) {
            ldmatrix(left, swizzled(a, Tile::warp_row() + lane % 16 + 16 * m, 2 * ka + lane / 16));
            EACH(n, Tile::WARP_COLUMNS / 8) {
                mma_sync<BFLOAT>(sums[2 * m] + 2 * n, sums[2 * m + 1] + 2 * n, left, right + 2 * n);
            }
        }
    }

    static DEVICE void publish() {}
    static DEVICE void end() {}
    static DEVICE void finish(typename Tile::Sums&) {}
    static DEVICE void pin(typename Tile::Sums&) {}
};

#if __CUDA_ARCH__ == 900

// Defined in wgmma.cu, for each width that a kernel uses.
template <int COLUMNS, bool BFLOAT> DEVICE void wgmma_async(float (&sums)[2][COLUMNS / 4], int64 a, int64 b);

// wgmma reads shared memory asynchronously, and runs one K iteration behind the threads.
template <class Tile, bool BFLOAT> struct Wgmma {
    static constexpr int LAG = 1;

    // The address, the 1,024 bytes between groups of eight lines, and the swizzle mode.
    static DEVICE int64 descriptor(unsigned char* lines, int line, int quarter) {
        return ((shared_address(lines) + line * 128) / 16 + 2 * quarter) | 1ll << 16 | 64ll << 32 | 1ll << 62;
    }

    static DEVICE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

    static DEVICE void multiply(typename Tile::Sums& sums, unsigned char* a, int ka, unsigned char* b, int kb) {
        wgmma_async<Tile::WARP_COLUMNS, BFLOAT>(
            sums, descriptor(a, Tile::warp_row() / 64 * 64, ka), descriptor(b, Tile::warp_column(), kb));
    }

    static DEVICE void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

    static DEVICE void end() {
        asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 1;" ::: "memory");
    }

    static DEVICE void finish(typename Tile::Sums& sums) {
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        pin(sums);
    }

    // Keeps the compiler from touching the accumulators while a wgmma is in flight.
    static DEVICE void pin(typename Tile::Sums& sums) {
        EACH(r, 2) EACH(c, Tile::OWN_COLUMNS) asm volatile("" : "+f"(sums[r][c]) :: "memory");
    }
};

#endif

enum Route { COPIED, STAGED, FETCHED };  // copied unchanged, or converted from shared or global memory

// T is f16 or bf16. bf16 is too coarse alone, so with 2 PASSES a line of activations holds 32
// values and what their rounding left out, and with 3 a line of weights does too.
template <class Tile, class Cores, class T, class Weights, int K, Route ROUTE, int PASSES, int STAGES, int THROTTLE>
struct Pipeline {
    static constexpr int ROWS = Tile::ROWS, COLUMNS = Tile::COLUMNS, AHEAD = STAGES - 1 - Cores::LAG;
    static constexpr int K_TILE = PASSES == 1 ? 64 : 32, K_ITERATIONS = ceil_div(K, K_TILE);
    static constexpr int FRAGMENT = Weights::FRAGMENT, FRAGMENTS = K_TILE / FRAGMENT, OWN = ceil_div(COLUMNS * FRAGMENTS, THREADS);
    static constexpr int SLOT_BYTES = 4 * Weights::RAW_WORDS * THREADS;
    static constexpr int STAGE_BYTES = ROWS * 128 + (ROUTE == COPIED ? COLUMNS * 128 : ROUTE == STAGED ? OWN * SLOT_BYTES : 0);

    const Tile& tile;
    typename Weights::Buffer weights;
    index offset, stride;

    static DEVICE unsigned char* x_lines(word k_tile) { return shared + k_tile % STAGES * STAGE_BYTES; }
    static DEVICE word* slot(word k_tile, int i) { return (word*)(x_lines(k_tile) + ROWS * 128 + i * SLOT_BYTES); }

    static DEVICE unsigned char* weight_lines(word k_tile) {
        if (ROUTE == COPIED) return x_lines(k_tile) + ROWS * 128;
        return shared + STAGES * STAGE_BYTES + k_tile % (2 + Cores::LAG) * (COLUMNS * 128);
    }

    // A thread's fragments of the weights. Columns and rows that are not there keep what shared memory
    // held, as nobody reads their results.
    static DEVICE int column(int i) { return i * (THREADS / FRAGMENTS) + threadIdx.x / FRAGMENTS; }
    static DEVICE int within() { return threadIdx.x % FRAGMENTS * FRAGMENT; }
    static DEVICE bool within_k(int k_tile) { return K % K_TILE == 0 || k_tile * K_TILE + within() < K; }
    DEVICE bool has(int i) const { return (OWN * THREADS == COLUMNS * FRAGMENTS || column(i) < COLUMNS) && tile.has_column(column(i)); }
    DEVICE index at(int k_tile, int i) const { return offset + (tile.first_column + column(i)) * stride + k_tile * K_TILE + within(); }

    DEVICE void start_weights(int k_tile) const {
        const bool present = within_k(k_tile);
        EACH(i, OWN) if (has(i)) {
            if constexpr (ROUTE == COPIED) {
                cp_async_16(swizzled(weight_lines(k_tile), column(i), within() / 8), weights + (present ? at(k_tile, i) : offset), present);
            } else if constexpr (ROUTE == STAGED) {
                if (present) Weights::template move<STAGE>(weights, at(k_tile, i), FRAGMENT, slot(k_tile, i));
            }
        }
    }

    DEVICE void convert(int k_tile) const {
        EACH(i, OWN) if (has(i)) {
            float w[FRAGMENT] = {};
            if (within_k(k_tile)) {
                const int left = K - k_tile * K_TILE - within();
                Weights::unpack(Weights::template move<ROUTE == STAGED ? COLLECT : FETCH>(weights, at(k_tile, i), left, slot(k_tile, i)), w);
            }
            const auto to = [&](int eighth) { return (T*)swizzled(weight_lines(k_tile), column(i), within() / 8 + eighth); };
            if constexpr (PASSES == 3) write_parts<8>(to(0), to(4), w);
            else { EACH(j, FRAGMENT / 8) write_vector<8>(to(j), w + 8 * j); }
        }
    }

    DEVICE void multiply(typename Tile::Sums& sums, const T* x) const {
        const int first = tile.first_of(K_ITERATIONS, tile.split), end = tile.first_of(K_ITERATIONS, tile.split + 1);
        for (int k_tile = first; k_tile < min(first + AHEAD, end); ++k_tile) {
            cp_async_wait<THROTTLE - 1>();  // as in a matvec, so as not to delay the running kernel
            start_weights(k_tile);
            cp_async_commit();
        }
        pdl_wait();
        if (first >= end) return;
        const T* lines[ROWS / 32];
        EACH(i, ROWS / 32) {
            lines[i] = x + (int64)tile.rows[32 * i + threadIdx.x / 8] * (ceil_div(K, 64) * 64 * 64 / K_TILE) + threadIdx.x % 8 * 8;
        }
        const auto start_x = [&](int k_tile) {
            EACH(i, ROWS / 32) if (const int line = 32 * i + threadIdx.x / 8; line < tile.rows.count) {
                cp_async_16(swizzled(x_lines(k_tile), line, threadIdx.x % 8), lines[i] + k_tile * 64, true);
            }
        };
        for (int k_tile = first; k_tile < first + AHEAD; ++k_tile) {
            if (k_tile < end) start_x(k_tile);
            cp_async_commit();
        }
        Cores::pin(sums);
#pragma unroll 1
        for (int k_tile = first; k_tile < end; ++k_tile) {
            cp_async_wait<AHEAD - 1>();
            if constexpr (ROUTE != COPIED) convert(k_tile);
            Cores::publish();
            __syncthreads();
            if (k_tile + AHEAD < end) start_x(k_tile + AHEAD), start_weights(k_tile + AHEAD);
            cp_async_commit();
            unsigned char *const a = x_lines(k_tile), *const b = weight_lines(k_tile);
            Cores::begin();
            EACH(k, K_TILE / 16) {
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
