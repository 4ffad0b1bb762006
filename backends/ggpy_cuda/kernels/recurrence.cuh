// One head's state, in the registers of a block: four threads for each value, sharing its keys.

template <int SIZE, bool DELTA, bool KEY_MAJOR, bool LAGGED> struct Head {
    static constexpr int PADDED = ceil_div(SIZE, 16) * 16, VECS = PADDED / 16;
    static constexpr bool VECTORISED = SIZE == PADDED && !KEY_MAJOR;
    enum { R, W, K, V, A, B, OUT, VECTORS };
    typedef float Token[VECTORS][PADDED];  // zeros past the size

    float state[VECS][4];

    static DEVICE int value() { return threadIdx.x / 4; }
    static DEVICE int key(int vec) { return vec * 16 + threadIdx.x % 4 * 4; }
    static DEVICE bool present(int key) { return key < SIZE && value() < SIZE; }
    static DEVICE int place(int key) { return KEY_MAJOR ? key * SIZE + value() : value() * SIZE + key; }

    DEVICE void load(const float* memory) {
        EACH(vec, VECS) {
            if constexpr (VECTORISED) read_vector<4>(state[vec], memory + place(key(vec)));
            else { EACH(i, 4) state[vec][i] = present(key(vec) + i) ? memory[place(key(vec) + i)] : 0.0f; }
        }
    }

    // The same by way of shared memory, which leaves the registers free until the state is needed.
    static DEVICE void stage(word* space, const float* memory) {
        EACH(vec, VECS) move_words<STAGE, 4>(nullptr, space + vec * 4 * THREADS, (const word*)memory + place(key(vec)));
        cp_async_commit();
    }

    DEVICE void collect(const word* space) {
        cp_async_wait<0>();
        EACH(vec, VECS) read_vector<4>(state[vec], (const float*)space + (vec * THREADS + threadIdx.x) * 4);
    }

    DEVICE void store(float* memory) const {
        EACH(vec, VECS) {
            if constexpr (VECTORISED) write_vector<4>(memory + place(key(vec)), state[vec]);
            else { EACH(i, 4) if (present(key(vec) + i)) memory[place(key(vec) + i)] = state[vec][i]; }
        }
    }

    DEVICE float times(const float* vector) const {
        float x[4], sums[4] = {};
        EACH(vec, VECS) {
            read_vector<4>(x, vector + key(vec));
            EACH(i, 4) sums[i] = fmaf(state[vec][i], x[i], sums[i]);
        }
        return reduce<Sum, 4>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }

    DEVICE void advance(Token& token) {
        float out = LAGGED ? times(token[R]) : 0.0f;
        const float v = token[V][value()], recalled = DELTA ? times(token[A]) : 0.0f;
        EACH(vec, VECS) {
            float w[4], k[4], b[4];
            read_vector<4>(w, token[W] + key(vec));
            read_vector<4>(k, token[K] + key(vec));
            EACH(i, 4) state[vec][i] = fmaf(state[vec][i], w[i], v * k[i]);
            if constexpr (DELTA) {
                read_vector<4>(b, token[B] + key(vec));
                EACH(i, 4) state[vec][i] = fmaf(recalled, b[i], state[vec][i]);
            }
        }
        if (!LAGGED) out = times(token[R]);
        if (threadIdx.x % 4 == 0) token[OUT][value()] = out;
    }
};
