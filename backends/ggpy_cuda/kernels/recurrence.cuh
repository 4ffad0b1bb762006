// One head's state, in the registers of a block: four threads for each value, sharing its keys.

template <int SIZE, bool DELTA, bool KEY_MAJOR, bool LAGGED> struct Head {
    static constexpr int PADDED = ceil_div(SIZE, 16) * 16, RUNS = PADDED / 16;
    static constexpr bool IN_RUNS = SIZE == PADDED && !KEY_MAJOR;
    enum { R, W, K, V, A, B, OUT, VECTORS };
    typedef float Token[VECTORS][PADDED];  // zeros past the size

    float state[RUNS][4];

    static DEVICE int value() { return threadIdx.x / 4; }
    static DEVICE int key(int run) { return run * 16 + threadIdx.x % 4 * 4; }
    static DEVICE bool present(int key) { return key < SIZE && value() < SIZE; }
    static DEVICE int place(int key) { return KEY_MAJOR ? key * SIZE + value() : value() * SIZE + key; }

    DEVICE void load(const float* memory) {
        EACH(run, RUNS) {
            if constexpr (IN_RUNS) read_run<4>(state[run], memory + place(key(run)));
            else { EACH(i, 4) state[run][i] = present(key(run) + i) ? memory[place(key(run) + i)] : 0.0f; }
        }
    }

    // The same by way of shared memory, which leaves the registers free until the state is needed.
    static DEVICE void stage(word* room, const float* memory) {
        EACH(run, RUNS) move_words<STAGE, 4>(nullptr, room + run * 4 * THREADS, (const word*)memory + place(key(run)));
        commit_copies();
    }

    DEVICE void collect(const word* room) {
        await_copies<0>();
        EACH(run, RUNS) read_run<4>(state[run], (const float*)room + (run * THREADS + threadIdx.x) * 4);
    }

    DEVICE void store(float* memory) const {
        EACH(run, RUNS) {
            if constexpr (IN_RUNS) write_run<4>(memory + place(key(run)), state[run]);
            else { EACH(i, 4) if (present(key(run) + i)) memory[place(key(run) + i)] = state[run][i]; }
        }
    }

    DEVICE float times(const float* vector) const {
        float x[4], sums[4] = {};
        EACH(run, RUNS) {
            read_run<4>(x, vector + key(run));
            EACH(i, 4) sums[i] = fmaf(state[run][i], x[i], sums[i]);
        }
        return fold<Sum, 4>((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }

    DEVICE void step(Token& token) {
        float out = LAGGED ? times(token[R]) : 0.0f;
        const float v = token[V][value()], recalled = DELTA ? times(token[A]) : 0.0f;
        EACH(run, RUNS) {
            float w[4], k[4], b[4];
            read_run<4>(w, token[W] + key(run));
            read_run<4>(k, token[K] + key(run));
            EACH(i, 4) state[run][i] = fmaf(state[run][i], w[i], v * k[i]);
            if constexpr (DELTA) {
                read_run<4>(b, token[B] + key(run));
                EACH(i, 4) state[run][i] = fmaf(recalled, b[i], state[run][i]);
            }
        }
        if (!LAGGED) out = times(token[R]);
        if (threadIdx.x % 4 == 0) token[OUT][value()] = out;
    }
};
