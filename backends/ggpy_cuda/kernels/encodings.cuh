// The encodings of activations for tensor cores.

// Scratch memory starts with a counter for each block of a split-K matmul.
constexpr int COUNTERS = 1024;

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

// One row's place in an array of activations. The array is `[slices][rows][128 bytes]`, so that a tile's part
// of a slice is one contiguous copy. The eight chunks of a line are swizzled by the row's place in its tile.
struct Line {
    index position, rows;
    word swizzle;

    static DEVICE Line in_place(index row, index rows, index period) { return {row, rows, word(natural(row) % natural(period))}; }

    // As sort_by_expert.cu left it.
    static DEVICE Line sorted(index row, index rows, const unsigned char* scratch) {
        const word place = ((const word*)scratch)[COUNTERS + rows + row];
        return {index(place / 8), rows, place / 8 - place};
    }

    // A chunk is 8 values of 16 bits.
    template <class T> DEVICE T* chunk(T* array, word number) const {
        return array + ((int64)(number / 8) * rows + position) * 64 + (number ^ swizzle) % 8 * 8;
    }

    // Each of these writes four values, from column `k`.
    DEVICE void write(f16* array, word k, const float* x) const { write_vector<4>(chunk(array, k / 8) + k % 8, x); }

    // A line has the first parts of 32 values, and then their rests.
    DEVICE void write_split(bf16* array, word k, const float* x) const {
        float parts[2][4];
        EACH(i, 4) parts[0][i] = bf16_lead(x[i]), parts[1][i] = bf16_rest(x[i]);
        EACH(part, 2) write_vector<4>(chunk(array, k / 32 * 8 + part * 4 + k / 8 % 4) + k % 8, parts[part]);
    }

    // In the order in which `QuantStream` decodes weights: of each 256, value 64 t + 4 j + e goes to MMA j, at
    // the place of lane t's value e. Neighbouring lanes hold t and t ^ 1, and trade pairs to fill whole sectors.
    template <class T> DEVICE void write_permuted(T* array, word k, const float* x) const {
        union { word pairs[2]; T values[4]; } own;
        EACH(i, 4) assign(own.values[i], x[i]);
        const bool odd = k & 64;
        const word other = __shfl_xor_sync(~0u, odd ? own.pairs[0] : own.pairs[1], 1);
        T* const to = chunk(array, k / 256 * 32 + k / 4 % 16 * 2 + odd) + k / 128 % 2 * 4;
        *(Pack<word, 2>*)to = {odd ? other : own.pairs[0], odd ? own.pairs[1] : other};
    }
};

// Which four of each 256 columns a lane must hold for `write_permuted`.
DEVICE word permuted_lane(word lane) { return lane / 64 * 64 + lane % 4 * 16 + lane % 64 / 4; }
