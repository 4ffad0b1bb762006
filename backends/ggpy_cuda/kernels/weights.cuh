// Weights of any format behind one interface. A row is read in fragments of FRAGMENT values. `move`
// fetches a fragment's raw words, and `unpack` or `dot` uses them.

// A fragment reaches registers either straight from global memory (FETCH), or by a cp.async to shared memory
// (STAGE) and a later read (COLLECT). Each thread has its own words in a slot, so it waits for its own copies
// and for no other thread.
enum Move { FETCH, STAGE, COLLECT };

// In memory, each four words lie `apart` from the last four.
template <Move MOVE, int COUNT> DEVICE void move_words(word* raw, word* slot, const word* memory, int64 apart = 4) {
    constexpr int VEC = COUNT % 4 ? 1 : 4;
    EACH(vec, COUNT / VEC) {
        const int at = vec * VEC, own = at * THREADS + threadIdx.x * VEC;
        const word* const from = memory + vec * (VEC == 4 ? apart : 1);
        if constexpr (MOVE == STAGE) cp_async<4 * VEC>(slot + own, from);
        else read_vector<VEC>(raw + at, (const i32*)(MOVE == FETCH ? from : slot + own));
    }
}

// With ALIGNED, every fragment is whole and starts at a multiple of 16 bytes. No other is staged.
template <class T, int FRAGMENT_, bool ALIGNED> struct Floats {
    static constexpr int FRAGMENT = FRAGMENT_, RAW_WORDS = FRAGMENT * sizeof(T) / 4;
    typedef const T* Buffer;
    union Raw { word words[RAW_WORDS]; T values[FRAGMENT]; };

    template <Move MOVE> static DEVICE Raw move(Buffer buffer, index at, int left, word* slot = nullptr) {
        Raw raw;
        if constexpr (ALIGNED) move_words<MOVE, RAW_WORDS>(raw.words, slot, (const word*)(buffer + at));
        else { EACH(i, FRAGMENT) raw.values[i] = i < left ? buffer[at + i] : T{}; }
        return raw;
    }

    static DEVICE void unpack(const Raw& raw, float* values) {
        EACH(i, FRAGMENT) values[i] = widen(raw.values[i]);
    }
};

// A buffer of quantised blocks, as a struct of arrays.
template <class Format> struct Blocks {
    const unsigned char* arrays;
    int64 capacity;  // blocks in each array

    // A field smaller than a word is loaded with its neighbours. One that is read eight words at a time is
    // stored in two halves, or each load would use only half of a sector.
    template <Move MOVE, int START, int BYTES, int COUNT>
    DEVICE void move(word* raw, word* slot, index block, word first) const {
        const auto place = natural(block) * BYTES;
        const word* const memory = (const word*)(arrays + START * capacity) + (place / 4 + first) / (COUNT == 8 ? 2 : 1);
        move_words<MOVE, COUNT>(raw, slot, memory, capacity * BYTES / 8);
        if constexpr (BYTES < 4 && MOVE != STAGE) *raw = *raw >> place % 4 * 8 & (1 << 8 * BYTES) - 1;
    }
};

// Value i of a group is scales[i / 16] * (byte i - ZERO) + biases[i / 16].
struct Group { word words[8]; float scales[2], biases[2]; };

DEVICE word look_up(word nibbles, word t0, word t1, word t2, word t3) {
    const word pairs = nibbles | nibbles >> 4;
    const word picks = __byte_perm(pairs, 0, 0x4420);  // the four nibbles, side by side
    const word low = __byte_perm(t0, t1, picks & 0x7777), high = __byte_perm(t2, t3, picks & 0x7777);
    return __byte_perm(low, high, 0x3210 | (picks & 0x8888) >> 1);
}

// 32 activations quantised to 8 bits, with one scale.
struct alignas(16) Q8Activations {
    word words[8];
    int sums[2];
    float scale;

    // Eight neighbouring lanes each bring four values, from column `k` of a row of PADDED_K.
    template <int PADDED_K> static DEVICE void write_four(Q8Activations* row, int k, const float* x) {
        const word lanes = PADDED_K % 128 ? 0xffu << (threadIdx.x & 24) : ~0u;  // whole warps shuffle faster
        word top = __float_as_uint(1e-30f);  // compared as bits, so that a NaN wins and spreads
        EACH(i, 4) top = max(top, __float_as_uint(fabsf(x[i])));
        EACH(level, 3) top = max(top, __shfl_xor_sync(lanes, top, 1 << level));
        const float scale = float_bits(top) * (1.0f / 127), inverse = reciprocal(scale);
        word b[4];  // adding 1.5 * 2^23 leaves the rounded value in the low byte
        EACH(i, 4) b[i] = __float_as_uint(fmaf(x[i], inverse, 12582912.0f));
        const word packed = __byte_perm(__byte_perm(b[0], b[1], 0x40), __byte_perm(b[2], b[3], 0x40), 0x5410);
        int sum = dot_bytes(0x01010101, packed, 0);
        EACH(level, 2) sum += __shfl_xor_sync(lanes, sum, 1 << level);
        Q8Activations& own = row[k / 32];
        own.words[k / 4 % 8] = packed;
        if (k % 16 == 0) own.sums[k / 16 % 2] = sum;
        if (k % 32 == 0) own.scale = fmaf(scale, 0.0f, scale);  // bytes cannot hold an infinity: NaN
    }
};

// A Format has ZERO, GROUPS, RAW_WORDS, ONE_SCALE, BIASED, and the generated `move` and `decode`.
template <class Format> struct Quants {
    static constexpr int FRAGMENT = 32, RAW_WORDS = Format::RAW_WORDS;
    typedef Blocks<Format> Buffer;
    struct Raw { word words[RAW_WORDS]; word group; };

    template <Move MOVE> static DEVICE Raw move(Buffer buffer, index at, int = FRAGMENT, word* slot = nullptr) {
        Raw raw;
        raw.group = natural(at) / FRAGMENT % Format::GROUPS;
        Format::template move<MOVE>(raw.words, slot, buffer, natural(at) / FRAGMENT / Format::GROUPS, raw.group);
        return raw;
    }

    static DEVICE float value(const Group& group, word bytes, int byte, int half) {
        // The byte goes into the low bits of 2^23, which is quicker than a conversion.
        const float q = float_bits(__byte_perm(bytes, 0x4b000000, 0x7650 + byte)) - (8388608.0f + Format::ZERO);
        const float scaled = (half ? group.scales[1] : group.scales[0]) * q;
        return Format::BIASED ? scaled + (half ? group.biases[1] : group.biases[0]) : scaled;
    }

    static DEVICE void unpack(const Raw& raw, float* values) {
        const Group group = Format::decode(raw.words, raw.group);
        EACH(i, FRAGMENT) values[i] = value(group, group.words[i / 4], i % 4, i / 16);
    }

    static DEVICE float dot(const Raw& raw, const Q8Activations& x) {
        const Group group = Format::decode(raw.words, raw.group);
        int sums[2] = {-Format::ZERO * x.sums[0], -Format::ZERO * x.sums[1]};
        EACH(j, 8) sums[j / 4] = dot_bytes(group.words[j], x.words[j], sums[j / 4]);
        float total = Format::ONE_SCALE ? group.scales[0] * (sums[0] + sums[1])
                                        : group.scales[0] * sums[0] + group.scales[1] * sums[1];
        if (Format::BIASED) total += group.biases[0] * x.sums[0] + group.biases[1] * x.sums[1];
        return total * x.scale;
    }
};

// Up to four neighbours, from a multiple of their number.
template <int N, class Format> DEVICE void read_vector(float* to, Blocks<Format> buffer, index at) {
    static_assert(4 % N == 0);
    const auto raw = Quants<Format>::template move<FETCH>(buffer, at);
    const Group group = Format::decode(raw.words, raw.group);
    const int place = at & 31;
    word bytes = 0;
    EACH(j, 8) if (j == place / 4) bytes = group.words[j];
    EACH(i, N) to[i] = Quants<Format>::value(group, bytes, place % 4 / N * N + i, place / 16);
}

template <class Format> DEVICE float element(Blocks<Format> buffer, index at) {
    float value;
    read_vector<1>(&value, buffer, at);
    return value;
}
