// A recurrence in chunks of 16 tokens. With S the state before a chunk, and V its values,
//
//     U = S @ recalls.T + V @ recall_mixes.T        what each token's `a` finds in the state
//     O = S @ reads.T + V @ read_mixes.T            the outputs
//     S = S * decay + V @ keys.T + U @ rewrites.T
//
// None of the right operands depends on S, so `Chunk` makes them for all chunks at once, and only
// `Pass` goes in order. Nothing divides by a decay, which may therefore be 0.

// REWRITES says that there is a `b` other than `k`, and ONE_DECAY that `w` is the same for all keys.
template <int SIZE_, bool DELTA_, bool KEY_MAJOR_, bool LAGGED_, bool REWRITES_, bool ONE_DECAY_, bool TENSOR_CORES>
struct Record {
    static constexpr int SIZE = SIZE_, PADDED = ceil_div(SIZE, 32) * 32, MATRIX = PADDED * SIDE;
    static constexpr bool DELTA = DELTA_, KEY_MAJOR = KEY_MAJOR_, LAGGED = LAGGED_;
    static constexpr bool REWRITES = REWRITES_, ONE_DECAY = ONE_DECAY_;
    typedef Left<TENSOR_CORES> Operand;

    // Where the parts of a chunk lie, in floats. Each is made of whole blocks, but for the decay.
    enum {
        READS = 0,
        RECALLS = READS + MATRIX,
        KEYS = RECALLS + DELTA * MATRIX,
        REWRITE_KEYS = KEYS + MATRIX,
        MIXES = REWRITE_KEYS + REWRITES * MATRIX,  // of reads, and then of recalls
        DECAY = MIXES + 2 * BLOCK,
        VALUES = DECAY + PADDED,  // the pass puts the outputs in their place
        FLOATS = VALUES + MATRIX,
    };

    static DEVICE float* at(unsigned char* scratch, int64 number) { return (float*)scratch + number * FLOATS; }

    // In a matrix with a row for each token.
    static DEVICE int place(int token, int column) { return column / SIDE * BLOCK + token * SIDE + column % SIDE; }
};

// Eight lanes for each token, which hold vectors of four keys.
template <class R> struct Chunk {
    static constexpr int LANES = 8, VECS = R::PADDED / 32, HELD = 4 * VECS;
    enum { K, V, A, B = A + R::DELTA, W = B + R::REWRITES, VECTORS = W + !R::ONE_DECAY };
    struct Shared {
        float vectors[VECTORS][SIDE][R::PADDED + 4];
        float mixes[2][SIDE][SIDE];
        float decays[SIDE];
    };

    float r[HELD], w[HELD], k[HELD], v[HELD], a[HELD], b[HELD];

    static DEVICE Shared& common() { return *(Shared*)shared; }
    static DEVICE int token() { return threadIdx.x / LANES; }
    static DEVICE int key(int vec) { return vec * 32 + threadIdx.x % LANES * 4; }

    static DEVICE void share(int vector, const float* x) {
        EACH(vec, VECS) write_vector<4>(&common().vectors[vector][token()][key(vec)], x + 4 * vec);
    }

    static DEVICE void fetch(float* x, int vector, int of_token) {
        EACH(vec, VECS) read_vector<4>(x + 4 * vec, &common().vectors[vector][of_token][key(vec)]);
    }

    static DEVICE float dot(const float* x, const float* y) {
        float sums[2] = {};
        EACH(i, HELD) sums[i % 2] = fmaf(x[i], y[i], sums[i % 2]);
        return reduce<Sum, LANES>(sums[0] + sums[1]);
    }

    DEVICE void prepare(float* record) {
        share(K, k);
        share(V, v);
        if constexpr (R::DELTA) share(A, a);
        if constexpr (R::REWRITES) share(B, b);
        if constexpr (!R::ONE_DECAY) share(W, w);
        if (key(0) == 0) common().decays[token()] = w[0];
        const float zeros[4] = {};
        write_vector<4>(&common().mixes[0][0][0] + 4 * threadIdx.x, zeros);
        __syncthreads();
        write_by_keys(record);
        write_by_tokens(record);
    }

    // After a token, `S @ x` is `v * (k . x)` plus the earlier S times `w * x + a * (b . x)`.
    DEVICE void carry_back(float* x, const float* their_a, bool passes, float& mix) const {
        const float by_k = dot(x, k), by_b = R::REWRITES ? dot(x, b) : by_k;
        if (passes) {
            EACH(i, HELD) x[i] = R::DELTA ? fmaf(their_a[i], by_b, x[i] * w[i]) : x[i] * w[i];
            if (key(0) == 0) mix = by_k;
        }
    }

    // Carry each token's `r` and `a` back to the chunk's start, which solves its triangular system.
    DEVICE void write_by_tokens(float* record) {
        auto& mixes = common().mixes;
        for (int earlier = token() | 3; earlier >= 0; --earlier) {  // from the warp's last token
            float their_a[HELD];
            fetch(k, K, earlier);
            if constexpr (R::DELTA) fetch(their_a, A, earlier);
            if constexpr (R::REWRITES) fetch(b, B, earlier);
            if constexpr (R::ONE_DECAY) { EACH(i, HELD) w[i] = common().decays[earlier]; }
            else fetch(w, W, earlier);
            carry_back(r, their_a, earlier + R::LAGGED <= token(), mixes[0][token()][earlier]);
            if constexpr (R::DELTA) carry_back(a, their_a, earlier < token(), mixes[1][token()][earlier]);
        }
        EACH(vec, VECS) {
            const int place = R::place(token(), key(vec));
            R::Operand::store_vector(record + R::READS + place, r + 4 * vec);
            if constexpr (R::DELTA) R::Operand::store_vector(record + R::RECALLS + place, a + 4 * vec);
        }
        __syncwarp();
        const int place = R::place(token(), key(0));
        R::Operand::store_vector(record + R::MIXES + place, &mixes[0][0][0] + place);
    }

    // The matrices with a row for each key or value. Four lanes share a row.
    static DEVICE void write_by_keys(float* record) {
        const int first = threadIdx.x % 4 * 4;
        const auto& vectors = common().vectors;
        EACH(vec, VECS) {
            const int row = vec * 32 + threadIdx.x / 4, place = row * SIDE + first;
            float until_end[4], own = 1.0f, x[4];
            EACH(back, 4) {
                until_end[3 - back] = own;
                if constexpr (R::ONE_DECAY) own *= common().decays[first + 3 - back];
                else own *= vectors[W][first + 3 - back][row];
            }
            const float beside = __shfl_xor_sync(~0u, own, 1), across = __shfl_xor_sync(~0u, own * beside, 2);
            EACH(i, 4) until_end[i] *= (first & 4 ? 1.0f : beside) * (first & 8 ? 1.0f : across);
            if (first == 0) record[R::DECAY + row] = own * beside * across;
            EACH(i, 4) x[i] = vectors[K][first + i][row] * until_end[i];
            R::Operand::store_vector(record + R::KEYS + place, x);
            if constexpr (R::REWRITES) {
                EACH(i, 4) x[i] = vectors[B][first + i][row] * until_end[i];
                R::Operand::store_vector(record + R::REWRITE_KEYS + place, x);
            }
            EACH(i, 4) x[i] = vectors[V][first + i][row];
            write_vector<4>(record + R::VALUES + place, x);
        }
    }
};

// Some rows of one head's state. A pair of warps holds 16 of them, each for half of the keys.
template <class R, int VALUE_WARPS, int STAGES, template <int, int> class Copies> struct Pass {
    static constexpr int BLOCKS = R::PADDED / SIDE / 2;
    typedef Copies<R::VALUES + VALUE_WARPS * BLOCK, STAGES> Ring;
    typedef typename R::Operand Operand;

    int first_value;  // of all the warps
    int earlier;  // the chunks of other sequences that have gone through the ring
    Block state[BLOCKS];

    static DEVICE int value_warp() { return threadIdx.x / 64; }
    static DEVICE int key_warp() { return threadIdx.x / 32 % 2; }

    template <bool STORE> DEVICE void exchange(float* memory) {
        EACH(block, BLOCKS) EACH(half, 2) {
            const int value = first_value + value_warp() * SIDE + Block::row(half);
            const int key = (key_warp() * BLOCKS + block) * SIDE + Block::column();
            float* held = state[block].at[half];
            if constexpr (R::SIZE == R::PADDED && !R::KEY_MAJOR) {
                if (STORE) write_vector<4>(memory + value * R::SIZE + key, held);
                else read_vector<4>(held, memory + value * R::SIZE + key);
            } else {
                EACH(i, 4) if (max(key + i, value) < R::SIZE) {
                    const int place = R::KEY_MAJOR ? (key + i) * R::SIZE + value : value * R::SIZE + key + i;
                    if (STORE) memory[place] = held[i];
                    else held[i] = memory[place];
                }
            }
        }
    }

    DEVICE void fetch(const float* records, int chunk, int chunks) const {
        const float* const record = records + (int64)chunk * R::FLOATS;
        Ring::template fill<R::VALUES>(earlier + chunk, chunk < chunks, record, record + R::VALUES + first_value * SIDE);
    }

    static DEVICE void prepare() { Ring::prepare(); }

    DEVICE void process(float* memory, float* records, int chunks) {
        EACH(chunk, Ring::AHEAD) fetch(records, chunk, chunks);
        exchange<false>(memory);
        for (int chunk = 0; chunk < chunks; ++chunk) {
            Ring::await(earlier + chunk);
            advance(earlier + chunk, records + (int64)chunk * R::FLOATS + R::VALUES + first_value * SIDE);
            // The barrier in `advance` showed that all threads are done with the previous chunk.
            if constexpr (STAGES == 1) __syncthreads();
            fetch(records, chunk + Ring::AHEAD, chunks);
        }
        exchange<true>(memory);
        earlier += chunks;
    }

    // A later value has the weight 0 in an earlier token's output, but 0 * NaN is NaN. So a value that is not
    // finite is left out of the product, and makes the outputs NaN from its own token on.
    static DEVICE void read_finite(Block& out, Block values, const float* mixes) {
        EACH(half, 2) {
            int first = SIDE;
            EACH(i, 4) if (!isfinite(values.at[half][i])) first = min(first, Block::column() + i), values.at[half][i] = 0;
            EACH(level, 2) first = min(first, __shfl_xor_sync(~0u, first, 1 << level));
            EACH(i, 4) out.at[half][i] = Block::column() + i < first ? 0.0f : float_bits(0x7fc00000);
        }
        Operand(values).multiply(out, mixes);
    }

    DEVICE void advance(int number, float* outputs) {
        const float *const chunk = Ring::stage(number), *const own = chunk + key_warp() * BLOCKS * BLOCK;
        // What each warp of a pair recalls, and the second warp's outputs. These are double-buffered.
        float* const partials = Ring::end() + (number % 2 * VALUE_WARPS + value_warp()) * 3 * BLOCK;
        Block values = {}, out = {}, recalled = {};
        values.add(chunk + R::VALUES + value_warp() * BLOCK);
        const Operand written(values);
        if (key_warp() == 0) {
            written.multiply(out, chunk + R::MIXES);
            if (__any_sync(~0u, !values.finite())) read_finite(out, values, chunk + R::MIXES);
        } else if (R::DELTA) {
            written.multiply(recalled, chunk + R::MIXES + BLOCK);
        }
        EACH(block, BLOCKS) {
            const Operand cells(state[block]);
            if constexpr (R::DELTA) cells.multiply(recalled, own + R::RECALLS + block * BLOCK);
            cells.multiply(out, own + R::READS + block * BLOCK);
        }
        if constexpr (R::DELTA) recalled.store(partials + key_warp() * BLOCK);
        if (key_warp() == 1) out.store(partials + 2 * BLOCK);
        EACH(block, BLOCKS) {
            float decay[4];
            read_vector<4>(decay, chunk + R::DECAY + (key_warp() * BLOCKS + block) * SIDE + Block::column());
            EACH(half, 2) EACH(i, 4) state[block].at[half][i] *= decay[i];
            if constexpr (R::REWRITES || !R::DELTA) written.multiply(state[block], own + R::KEYS + block * BLOCK);
        }
        __syncthreads();
        if constexpr (R::DELTA) {
            recalled.add(partials + (1 - key_warp()) * BLOCK);
            if constexpr (!R::REWRITES) {  // with the same keys, one product writes both
                EACH(half, 2) EACH(i, 4) recalled.at[half][i] += values.at[half][i];
            }
            const Operand rewritten(recalled);
            const float* keys = own + (R::REWRITES ? R::REWRITE_KEYS : R::KEYS);
            EACH(block, BLOCKS) rewritten.multiply(state[block], keys + block * BLOCK);
        }
        if (key_warp() == 0) {
            out.add(partials + 2 * BLOCK);
            float* block = outputs + value_warp() * BLOCK;
            EACH(half, 2) EACH(i, 4) block[(Block::column() + i) * SIDE + Block::row(half)] = out.at[half][i];
        }
    }
};
