// Many rows of activations times weights. A block of eight warps computes ROWS x 128 results,
// each warp ROWS / 2 x 32 of them, and leaves them in registers for the epilogue.

constexpr int TILE_COLUMNS = 128;

// The power of two that brings a row's largest value near 2^14, where f16 is safe and precise.
DEVICE float f16_scale(float largest) {
    const int exponent = min(max((int)(__float_as_uint(largest) >> 23), 32), 254);
    return float_bits((word)(268 - exponent) << 23);
}

// The part of a value that rounding it to bf16 loses. What is not finite stays in the first part.
DEVICE float bf16_rest(float x) {
    const float rest = x - float_bits(__float_as_uint(x) & 0xffff0000);
    return rest == rest ? rest : 0.0f;
}

// The first part. It is cut, not rounded, so that no finite value becomes infinite.
DEVICE float bf16_lead(float x) { return x == x ? float_bits(__float_as_uint(x) & 0xffff0000) : x; }

template <int ROWS> struct Tile {
    // A thread holds, in each of its rows, four pairs of columns that lie eight apart.
    static constexpr int OWN_ROWS = ROWS / 16;
    typedef float Sums[OWN_ROWS][8];

    index first_row, end_row, first_column;

    static DEVICE int own_row(int r) { return threadIdx.x / 128 * (ROWS / 2) + r * 8 + threadIdx.x % 32 / 4; }
    static DEVICE int own_column() { return threadIdx.x / 32 % 4 * 32 + threadIdx.x % 4 * 2; }

    DEVICE index row(int r) const { return min(first_row + r, end_row - 1); }

    // A piece of the weights as floats, with zeros past the depth.
    template <class Weights, int WIDTH, int DEPTH>
    DEVICE void unpack(float* w, typename Weights::Buffer weights, index offset, index stride, int column, int k) const {
        EACH(i, Weights::PIECE) w[i] = 0;
        const index at = offset + min(first_column + column, (index)WIDTH - 1) * stride + k;
        if (k < DEPTH) Weights::unpack(Weights::fetch(weights, at, DEPTH - k), w);
    }

    // In f32 throughout. Rows of `x` are padded with zeros to a multiple of 64.
    template <class Weights, int WIDTH, int DEPTH>
    DEVICE void multiply_exactly(Sums& sums, const float* x, typename Weights::Buffer weights, index offset, index stride) const {
        constexpr int STEP = 32, PITCH = STEP + 4, PIECE = Weights::PIECE, PIECES = STEP / PIECE;
        float* const a = (float*)shared;
        float* const b = a + ROWS * PITCH;
        for (int k = 0; k < DEPTH; k += STEP) {
            for (int at = threadIdx.x; at < ROWS * STEP; at += THREADS) {
                a[at / STEP * PITCH + at % STEP] = x[(int64)row(at / STEP) * (ceil_div(DEPTH, 64) * 64) + k + at % STEP];
            }
            for (int at = threadIdx.x; at < TILE_COLUMNS * PIECES; at += THREADS) {
                float w[PIECE];
                unpack<Weights, WIDTH, DEPTH>(w, weights, offset, stride, at / PIECES, k + at % PIECES * PIECE);
                write_run<PIECE>(b + at / PIECES * PITCH + at % PIECES * PIECE, w);
            }
            __syncthreads();
#pragma unroll 1
            for (int j = 0; j < STEP; j += 4) {
                float xs[OWN_ROWS][4], ws[4];
                EACH(r, OWN_ROWS) read_run<4>(xs[r], a + own_row(r) * PITCH + j);
                EACH(c, 8) {
                    read_run<4>(ws, b + (own_column() + c / 2 * 8 + c % 2) * PITCH + j);
                    EACH(r, OWN_ROWS) EACH(i, 4) sums[r][c] = fmaf(xs[r][i], ws[i], sums[r][c]);
                }
            }
            __syncthreads();
        }
    }

#if __CUDA_ARCH__ >= 800
    static constexpr int STEP = 64, STAGES = 3, STAGE_BYTES = (ROWS + TILE_COLUMNS) * STEP * 2;

    // Where 8 values of a line lie in a stage. They are rotated, so that 8 lines fill all banks.
    static DEVICE unsigned char* place(int stage, int line, int eighth) {
        return shared + stage * STAGE_BYTES + line * 128 + (eighth ^ line % 8) * 16;
    }

    // On tensor cores, in T: f16 or bf16. Weights of that type are copied as they are (DIRECT), and
    // others converted. bf16 is too coarse alone, so further PASSES add what it left out: first of
    // the activations, from `x_rest`, and then of the weights.
    template <class T, class Weights, int WIDTH, int DEPTH, bool BFLOAT, bool DIRECT, int PASSES>
    DEVICE void multiply(Sums& sums, const T* x, const T* x_rest, typename Weights::Buffer weights, index offset, index stride) const {
        constexpr int STEPS = ceil_div(DEPTH, STEP), PIECE = Weights::PIECE, PIECES = STEP / PIECE;
        constexpr int OWN = TILE_COLUMNS * PIECES / THREADS;
        const int own = threadIdx.x % PIECES * PIECE;
        const auto column = [](int i) { return i * (THREADS / PIECES) + threadIdx.x / PIECES; };
        typename Weights::Raw raw[OWN];

        const auto start_loads = [&](int step) {
            const int stage = step % STAGES, k = step % STEPS * STEP;
            EACH(i, ROWS * 8 / THREADS) {
                const int line = i * (THREADS / 8) + threadIdx.x / 8, eighth = threadIdx.x % 8;
                const T* from = (step / STEPS == 1 ? x_rest : x) + (int64)row(line) * (STEPS * STEP);
                start_copy(place(stage, line, eighth), from + k + eighth * 8, true);
            }
            const bool present = DEPTH % STEP == 0 || k + own < DEPTH;
            const int depth = present ? k + own : 0;
            EACH(i, OWN) {
                const index at = offset + min(first_column + column(i), (index)WIDTH - 1) * stride + depth;
                if constexpr (DIRECT) start_copy(place(stage, ROWS + column(i), own / 8), weights + at, present);
                else raw[i] = Weights::fetch(weights, at, DEPTH - depth);
            }
        };
        const auto convert = [&](int step) {
            const bool present = DEPTH % STEP == 0 || step % STEPS * STEP + own < DEPTH;
            EACH(i, OWN) {
                float w[PIECE];
                Weights::unpack(raw[i], w);
                EACH(j, PIECE) {
                    if (PASSES == 3) w[j] = step / STEPS == 2 ? bf16_rest(w[j]) : bf16_lead(w[j]);
                    if (!present) w[j] = 0;
                }
                EACH(j, PIECE / 8) write_run<8>((T*)place(step % STAGES, ROWS + column(i), own / 8 + j), w + 8 * j);
            }
        };
#pragma unroll 1
        for (int step = 1 - STAGES; step < STEPS * PASSES; ++step) {
            const int next = step + STAGES - 1;
            await_copies<STAGES - 2>();
            __syncthreads();
            if (next < STEPS * PASSES) start_loads(next);
            commit_copies();
            if (step >= 0) multiply_stage<BFLOAT>(sums, step % STAGES);
            if (!DIRECT && next < STEPS * PASSES) convert(next);
        }
        __syncthreads();
    }

    template <bool BFLOAT> static DEVICE void multiply_stage(Sums& sums, int stage) {
        const int lane = threadIdx.x % 32;
        const int a_line = threadIdx.x / 128 * (ROWS / 2) + lane % 16;
        const int b_line = ROWS + threadIdx.x / 32 % 4 * 32 + lane / 16 * 8 + lane % 8;
        EACH(k, STEP / 16) {
            word a[4], b[8];
            EACH(n, 2) load_fragments(b + 4 * n, place(stage, b_line + 16 * n, 2 * k + lane / 8 % 2));
            EACH(m, OWN_ROWS / 2) {
                load_fragments(a, place(stage, a_line + 16 * m, 2 * k + lane / 16));
                EACH(n, 4) multiply_fragments<BFLOAT>(sums[2 * m] + 2 * n, sums[2 * m + 1] + 2 * n, a, b + 2 * n);
            }
        }
    }
#endif
};
