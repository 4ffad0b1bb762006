// The encodings of activations and weights for tensor cores.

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

template <int N> DEVICE void write_parts(bf16* lead, bf16* rest, const float* x) {
    float parts[2][N];
    EACH(i, N) parts[0][i] = bf16_lead(x[i]), parts[1][i] = bf16_rest(x[i]);
    write_vector<N>(lead, parts[0]);
    write_vector<N>(rest, parts[1]);
}

// In a row of activations, each 32 first parts are followed by their rests.
template <int N> DEVICE void write_split(bf16* row, index k, const float* x) {
    write_parts<N>(row + k + k / 32 * 32, row + k + k / 32 * 32 + 32, x);
}
