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

    DEVICE void store(float* memory) const {
        EACH(vec, VECS) {
            if constexpr (VECTORISED) write_vector<4>(memory + place(key(vec)), state[vec]);
            else { EACH(i, 4) if (present(key(vec) + i)) memory[place(key(vec) + i)] = state[vec][i]; }
        }
    }

    DEVICE void advance(Token& token) {
        advance(token, [&](int vec, float* to) { EACH(i, 4) to[i] = state[vec][i]; }, [&](int vec, float* from) { EACH(i, 4) state[vec][i] = from[i]; });
    }

    // For one token, the state can wait in shared memory, and go from there to its place. It then takes no registers.
    static DEVICE void stage(word* space, const float* memory) {
        EACH(vec, VECS) move_words<STAGE, 4>(nullptr, space + vec * 4 * THREADS, (const word*)memory + place(key(vec)));
        cp_async_commit();
    }

    static DEVICE void advance_staged(Token& token, const word* space, float* memory) {
        advance(
            token,
            [&](int vec, float* to) { read_shared_again(to, space + (vec * THREADS + threadIdx.x) * 4); },
            [&](int vec, float* from) { write_vector<4>(memory + place(key(vec)), from); });
    }

    // The compiler would rather keep what it has read, and spill it.
    static DEVICE void read_shared_again(float* to, const word* from) {
        asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3]) : "r"(shared_address(from)));
    }

    static DEVICE void add_products(float* sums, const float* own, const float* vector) {
        float x[4];
        read_vector<4>(x, vector);
        EACH(i, 4) sums[i] = fmaf(own[i], x[i], sums[i]);
    }

    static DEVICE float total(const float* sums) { return reduce<Sum, 4>((sums[0] + sums[1]) + (sums[2] + sums[3])); }

    // `get` and `put` move four of this thread's keys of the state.
    template <class Get, class Put> static DEVICE void advance(Token& token, Get get, Put put) {
        float own[4], recall[4] = {}, out[4] = {};
        if constexpr (DELTA) EACH(vec, VECS) get(vec, own), add_products(recall, own, token[A] + key(vec));
        const float v = token[V][value()], recalled = DELTA ? total(recall) : 0.0f;
        EACH(vec, VECS) {
            float w[4], k[4], b[4];
            get(vec, own);
            if constexpr (LAGGED) add_products(out, own, token[R] + key(vec));
            read_vector<4>(w, token[W] + key(vec));
            read_vector<4>(k, token[K] + key(vec));
            EACH(i, 4) own[i] = fmaf(own[i], w[i], v * k[i]);
            if constexpr (DELTA) {
                read_vector<4>(b, token[B] + key(vec));
                EACH(i, 4) own[i] = fmaf(recalled, b[i], own[i]);
            }
            if constexpr (!LAGGED) add_products(out, own, token[R] + key(vec));
            put(vec, own);
        }
        const float result = total(out);
        if (threadIdx.x % 4 == 0) token[OUT][value()] = result;
    }
};
