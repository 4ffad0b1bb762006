// Weights of any format behind one interface. A row is read in pieces of PIECE values:
// `fetch` starts the loads, and `unpack` or `dot` uses them later.

// With ALIGNED, every piece is whole and starts at a multiple of 16 bytes.
template <class T, bool ALIGNED> struct Floats {
    static constexpr int PIECE = 8;
    typedef const T* Buffer;
    union Raw { word words[2 * sizeof(T)]; T values[PIECE]; };

    static DEVICE Raw fetch(Buffer buffer, index at, int left) {
        Raw raw;
        if constexpr (ALIGNED) {
            EACH(i, sizeof(T) / 2) stream_in(raw.words + 4 * i, buffer + at + 4 * i);
        } else {
            EACH(i, PIECE) raw.values[i] = i < left ? buffer[at + i] : T{};
        }
        return raw;
    }

    static DEVICE void unpack(const Raw& raw, float* values) {
        EACH(i, PIECE) values[i] = widen(raw.values[i]);
    }
};

// A buffer of quantised blocks, a plane for each field.
template <class Format> struct Blocks {
    const unsigned char* planes;
    int64 room;  // blocks in a plane

    template <int START, int BYTES, int COUNT> DEVICE void read(word* to, index block, word first) const {
        const unsigned char* field = planes + START * room + (int64)block * BYTES;
        if constexpr (BYTES == 1) to[0] = *field;
        else if constexpr (BYTES == 2) to[0] = *(const unsigned short*)field;
        else read_run<COUNT>(to, (const i32*)field + first);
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

// 32 activations rounded to bytes, against one scale.
struct Bytes {
    word words[8];
    int sums[2];
    float scale;

    DEVICE Bytes(const float* x) : sums{0, 0} {
        word top = __float_as_uint(1e-30f);  // compared as bits, so that a NaN wins and spreads
        EACH(i, 32) top = max(top, __float_as_uint(fabsf(x[i])));
        scale = float_bits(top) * (1.0f / 127);
        const float inverse = 1.0f / scale;
        EACH(j, 8) {
            word b[4];  // adding 1.5 * 2^23 leaves the rounded value in the low byte
            EACH(i, 4) b[i] = __float_as_uint(fmaf(x[4 * j + i], inverse, 12582912.0f));
            words[j] = __byte_perm(__byte_perm(b[0], b[1], 0x40), __byte_perm(b[2], b[3], 0x40), 0x5410);
            sums[j / 4] = dot_bytes(0x01010101, words[j], sums[j / 4]);
        }
    }
};

// A Format has ZERO, GROUPS, RAW_WORDS, ONE_SCALE, BIASED, and the generated `fetch` and `decode`.
template <class Format> struct Quants {
    static constexpr int PIECE = 32;
    typedef Blocks<Format> Buffer;
    struct Raw { word words[Format::RAW_WORDS]; word group; };

    static DEVICE Raw fetch(Buffer buffer, index at, int = PIECE) {
        Raw raw;
        raw.group = (word)(at >> 5) % Format::GROUPS;
        Format::fetch(raw.words, buffer, (at >> 5) / Format::GROUPS, raw.group);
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
        EACH(i, PIECE) values[i] = value(group, group.words[i / 4], i % 4, i / 16);
    }

    static DEVICE float dot(const Raw& raw, const Bytes& x) {
        const Group group = Format::decode(raw.words, raw.group);
        int sums[2] = {-Format::ZERO * x.sums[0], -Format::ZERO * x.sums[1]};
        EACH(j, 8) sums[j / 4] = dot_bytes(group.words[j], x.words[j], sums[j / 4]);
        float total = Format::ONE_SCALE ? group.scales[0] * (sums[0] + sums[1])
                                        : group.scales[0] * sums[0] + group.scales[1] * sums[1];
        if (Format::BIASED) total += group.biases[0] * x.sums[0] + group.biases[1] * x.sums[1];
        return total * x.scale;
    }
};

template <class Format> DEVICE float element(Blocks<Format> buffer, index at) {
    const auto raw = Quants<Format>::fetch(buffer, at);
    const Group group = Format::decode(raw.words, raw.group);
    const int place = at & 31;
    word bytes = 0;
    EACH(j, 8) if (j == place / 4) bytes = group.words[j];
    return Quants<Format>::value(group, bytes, place % 4, place / 16);
}
