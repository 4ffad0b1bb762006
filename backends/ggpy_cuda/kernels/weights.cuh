// Weights of any format behind one interface. A row is read in fragments of FRAGMENT values. `move`
// fetches a fragment's raw words, and `unpack` or `decode` uses them.

// A fragment reaches registers either straight from global memory (FETCH), or by a cp.async to shared memory
// (STAGE) and a later read (COLLECT). A slot has SLOT_WORDS, for one fragment of each thread. Unless lanes stage
// TOGETHER, a thread has its own words there, and waits for no other thread.
enum Move { FETCH, STAGE, COLLECT };

// In memory, each four words lie `apart` from the last four.
template <Move MOVE, int COUNT> DEVICE void move_words(word* raw, word* slot, const word* memory, int64 apart = 4) {
    constexpr int VEC = COUNT % 4 ? 1 : 4;
    EACH(vec, COUNT / VEC) {
        word* const own = slot + vec * VEC * THREADS + threadIdx.x * VEC;
        const word* const from = memory + vec * (VEC == 4 ? apart : 1);
        if constexpr (MOVE == STAGE) cp_async<4 * VEC>(own, from);
        else read_vector<VEC>(raw + vec * VEC, (const i32*)(MOVE == FETCH ? from : own));
    }
}

// How much further than `at` a fragment lies, in blocks of BLOCK values. In a loop only this changes, so that most of
// an address is computed once. The part that is a `constant` becomes the offset of a copy's instruction.
struct Further {
    int64 varying = 0, constant = 0;

    DEVICE int64 total() const { return varying + constant; }
};

// With ALIGNED, every fragment is whole and starts at a multiple of 16 bytes. No other is staged.
template <class T, int FRAGMENT_, bool ALIGNED> struct Floats {
    static constexpr int FRAGMENT = FRAGMENT_, BLOCK = 1, RAW_WORDS = FRAGMENT * sizeof(T) / 4, SLOT_WORDS = RAW_WORDS * THREADS;
    static constexpr bool TOGETHER = false;
    typedef const T* Buffer;
    union Raw { word words[RAW_WORDS]; T values[FRAGMENT]; };

    template <Move MOVE> static DEVICE Raw move(Buffer buffer, index at, int left, word* slot = nullptr, Further further = {}) {
        Raw raw;
        if constexpr (ALIGNED) move_words<MOVE, RAW_WORDS>(raw.words, slot, (const word*)(buffer + at + further.total()));
        else { EACH(i, FRAGMENT) raw.values[i] = i < left ? buffer[at + i] : T{}; }
        return raw;
    }

    static DEVICE void unpack(const Raw& raw, float* values) {
        EACH(i, FRAGMENT) values[i] = widen(raw.values[i]);
    }
};

// A whole matrix of 16-bit floats, stored as [columns / PANEL][K][PANEL]. `at` counts as if it were [columns][K].
template <class T, int PANEL_, int K> struct Panels : Floats<T, 8, true> {
    static constexpr int PANEL = PANEL_;
    typedef Floats<T, 8, true> Across;  // eight columns at one place along K

    static DEVICE index offset(index column) { return natural(column) / PANEL * (PANEL * K) + natural(column) % PANEL; }

    template <Move> static DEVICE auto move(const T* buffer, index at, int left) {
        typename Across::Raw raw;
        EACH(i, 8) raw.values[i] = i < left ? buffer[offset(natural(at) / K) + (natural(at) % K + i) * PANEL] : T{};
        return raw;
    }
};

// A buffer of quantised blocks, as a struct of arrays. A block has BYTES in the array from START.
template <class Format> struct Blocks {
    const unsigned char* arrays;
    int64 capacity;  // blocks in each array

    // Less than a word comes with its neighbours, so many bytes of which lie before it.
    template <int BYTES> static DEVICE word before(index block, Further further) {
        return (word)(block + further.varying + further.constant % 4) * BYTES % 4;
    }

    template <Move MOVE, int START, int BYTES> DEVICE const word* words(index block, Further further, word first) const {
        const unsigned char* const own = arrays + START * capacity + (int64)natural(block) * BYTES + 4 * first;
        const int64 step = further.varying * BYTES - before<BYTES>(block, further);
        return (const word*)((MOVE == STAGE ? opaque(opaque(own) + step) : own + step) + further.constant * BYTES);
    }

    // COUNT of them, from word `first`. A HALVED array has each block's first half, and then all the second halves.
    template <Move MOVE, int START, int BYTES, int COUNT, bool HALVED>
    DEVICE void move(word* raw, word* slot, index block, Further further, word first) const {
        if constexpr (Format::GROUPS == 1 || MOVE == FETCH) {
            move_words<MOVE, COUNT>(raw, slot, words<MOVE, START, BYTES / (1 + HALVED)>(block, further, first), HALVED ? capacity * BYTES / 8 : 4);
        } else if constexpr (MOVE == COLLECT) {
            move_words<FETCH, COUNT>(raw, nullptr, staged<BYTES>(slot, first));
        }
        if constexpr (BYTES < 4 && MOVE != STAGE) *raw = *raw >> before<BYTES>(block, further) * 8 & (1 << 8 * BYTES) - 1;
    }

    // The groups of a block share words. So the lanes that take them copy the block once, a part each.
    template <int START, int BYTES> DEVICE void stage_together(word* slot, index block, Further further) const {
        constexpr int UNIT = BYTES % 16 ? 1 : 4;
        const word first = threadIdx.x % Format::GROUPS * UNIT;
        word* const to = staged<BYTES>(slot, first);
        const word* const from = words<STAGE, START, BYTES>(block, further, first);
        constexpr int APART = UNIT * Format::GROUPS;
        EACH(i, ceil_div(BYTES, 4 * APART)) if (4 * (first + i * APART) < BYTES) cp_async<4 * UNIT>(to + i * APART, from + i * APART);
    }

    template <int BYTES> static DEVICE word* staged(word* slot, word first) {
        return (word*)((unsigned char*)slot + opaque(4 * (threadIdx.x / Format::GROUPS * ceil_div(BYTES, 4) + first)));
    }
};

// As `__byte_perm`, but a selector's top bit gives eight copies of its byte's sign.
DEVICE word prmt(word low, word high, word selectors) {
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(low), "r"(high), "r"(selectors));
    return low;
}

// Four bytes that a constant picks from two words, each pair from one word. They are joined only where a word is needed.
struct Quad {
    word first, second, picks;

    Quad() = default;
    DEVICE Quad(word bytes) : first(bytes), second(0), picks(0x3210) {}
    DEVICE Quad(word first, word second, word picks) : first(first), second(second), picks(picks) {}
    DEVICE operator word() const { return picks == 0x3210 ? first : prmt(first, second, picks); }

    // The first or the second pair, each under byte 1 of `tops`.
    DEVICE word widened(int which, word tops) const {
        const word own = picks >> 8 * which;
        return __byte_perm(own & 4 ? second : first, tops, 0x5050 | own & 3 | (own >> 4 & 3) << 8);
    }
};

// Value i of a group is scales[i / 16] * (byte i - ZERO) + biases[i / 16].
struct Group { Quad words[8]; float scales[2], biases[2]; };

// Four bytes of a constant table. `threadIdx.z` is 0; it keeps `low` in a register, which each use would load again.
DEVICE word permute(word low, word high, word selectors) { return prmt(low | threadIdx.z, high, selectors); }

// A table's entries for the low nibbles of a word's bytes, and for the high ones. A selector for the wrong half of the
// table gives that half's signs, which must be zeros. So a table that straddles 128 is kept as its distances from there.
template <word T0, word T1, word T2, word T3> DEVICE auto look_up_nibbles(word nibbles) {
    constexpr word TOPS = 0x80808080, ONES = 0x01010101;
    constexpr bool STRADDLES = (T0 | T1 | T2 | T3) & TOPS;
    static_assert(!STRADDLES || !((T0 | T1 | T0 - ONES | T1 - ONES | ~T2 | ~T3) & TOPS));
    word found[2];
    EACH(half, 2) {
        const word low = nibbles >> 16 * half, high = (nibbles ^ 0x88888888) >> 16 * half;
        if constexpr (STRADDLES) found[half] = TOPS - permute(TOPS - T0, TOPS - T1, low) + permute(T2 - TOPS, T3 - TOPS, high);
        else found[half] = permute(T0, T1, low) + permute(T2, T3, high);
    }
    struct { Quad x, y; } both{{found[0], found[1], 0x6420}, {found[0], found[1], 0x7531}};
    return both;
}

// A format's codebook, in global memory or as a copy in shared memory.
template <bool SHARED> struct Codebook {
    const word* words;

    DEVICE Codebook operator+(int start) const { return {words + start}; }

    // `blockDim.z` is 1. With a factor that the compiler cannot see, a global address takes one instruction in place of three.
    template <class T> DEVICE T entry(word at) const {
        if constexpr (SHARED) return *(const T*)((const char*)words + opaque(at * (word)sizeof(T)));
        else return __ldg((const T*)((const char*)words + (unsigned long long)at * (word)(sizeof(T) * blockDim.z)));
    }
};
template <bool SHARED> DEVICE word word_at(Codebook<SHARED> codebook, word at) { return codebook.template entry<word>(at); }
template <bool SHARED> DEVICE uint2 pair_at(Codebook<SHARED> codebook, word at) { return codebook.template entry<uint2>(at); }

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

// format.cu defines each Format.
template <class Format> struct Quants {
    static constexpr int FRAGMENT = 32, BLOCK = FRAGMENT * Format::GROUPS;
    static constexpr int RAW_WORDS = Format::RAW_WORDS, SLOT_WORDS = Format::BLOCK_WORDS * THREADS / Format::GROUPS;
    static constexpr bool TOGETHER = Format::GROUPS > 1;
    typedef Blocks<Format> Buffer;
    struct Raw { word words[RAW_WORDS]; word group; };

    template <Move MOVE> static DEVICE Raw move(Buffer buffer, index at, int = FRAGMENT, word* slot = nullptr, Further further = {}) {
        Raw raw;
        raw.group = (MOVE == FETCH ? natural(at) / FRAGMENT : threadIdx.x) % Format::GROUPS;
        Format::template move<MOVE>(raw.words, slot, buffer, natural(at) / BLOCK, further, raw.group);
        return raw;
    }

    static DEVICE float value(const Group& group, word bytes, int byte, int half) {
        // The byte goes into the low bits of 2^23, which is quicker than a conversion.
        float q = float_bits(__byte_perm(bytes, 0x4b000000, 0x7650 + byte)) - (8388608.0f + Format::ZERO);
        // With one more bit of exponent, an E4M3 is an f16 of 1/256 its value.
        if constexpr (Format::FP8) q = half_bits((int)(bytes << 24 - 8 * byte) >> 17 & 0xbf80) * 256.0f;
        const float scaled = (half ? group.scales[1] : group.scales[0]) * q;
        return Format::BIASED ? scaled + (half ? group.biases[1] : group.biases[0]) : scaled;
    }

    static DEVICE void unpack(const Raw& raw, float* values) {
        const Group group = decode(raw);
        EACH(i, FRAGMENT) values[i] = value(group, group.words[i / 4], i % 4, i / 16);
    }

    static DEVICE Group decode(const Raw& raw) { return Format::decode(raw.words, raw.group); }

    static DEVICE Group decode(const Raw& raw, const word* copy) { return Format::template decode<true>(raw.words, raw.group, copy); }

    static DEVICE float dot(const Group& group, const Q8Activations& x) {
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
