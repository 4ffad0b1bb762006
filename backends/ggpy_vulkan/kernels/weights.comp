// Weights of any format behind one interface. A row is read in fragments, of 8 floats or of 32
// quantised values: `fetch_*` starts the loads, and `unpack` or `dot_bytes` uses them later.

struct Raw_f16 { uvec4 bits; };
struct Raw_bf16 { uvec4 bits; };
struct Raw_f32 { vec4 low, high; };

Raw_f16 fetch_f16(address p, index at, int left) { return Raw_f16(Quad(p + address(at) * 2).bits); }
Raw_bf16 fetch_bf16(address p, index at, int left) { return Raw_bf16(Quad(p + address(at) * 2).bits); }
Raw_f32 fetch_f32(address p, index at, int left) { return Raw_f32(read_quad_f32(p, at), read_quad_f32(p, at + 4)); }

// For fragments that start anywhere, or of which only `left` values exist.
#define FETCH_LOOSE(name, read) \
    Raw_f32 name(address p, index at, int left) { return Raw_f32(read(p, at, left), read(p, at + 4, left - 4)); }
FETCH_LOOSE(fetch_loose_f32, read_loose_f32)
FETCH_LOOSE(fetch_loose_f16, read_loose_f16)
FETCH_LOOSE(fetch_loose_bf16, read_loose_bf16)

void unpack(Raw_f16 raw, out vec4 w[2]) { w = vec4[](widen_f16(raw.bits.xy), widen_f16(raw.bits.zw)); }
void unpack(Raw_bf16 raw, out vec4 w[2]) { w = vec4[](widen_bf16(raw.bits.xy), widen_bf16(raw.bits.zw)); }
void unpack(Raw_f32 raw, out vec4 w[2]) { w = vec4[](raw.low, raw.high); }

// Value i of a group is scales[i / 16] * (byte i - zero) + biases[i / 16].
struct Group { uint words[8]; vec2 scales, biases; };

#define READ_WORDS(raw, to, count, place) \
    EACH(i, count % 4) raw[to + i] = Word(place + 4 * i).bits; \
    EACH(quad, count / 4) { \
        const uvec4 bits = Quad(place + 16 * quad).bits; \
        EACH(i, 4) raw[to + 4 * quad + i] = bits[i]; \
    }

uint look_up(uint nibbles, uint t0, uint t1, uint t2, uint t3) {
    uint bytes = 0;
    EACH(i, 4) {
        const uint nibble = nibbles >> 8 * i;
        const uvec2 pair = (nibble & 8) == 0 ? uvec2(t0, t1) : uvec2(t2, t3);
        bytes |= (((nibble & 4) == 0 ? pair.x : pair.y) >> (nibble & 3) * 8 & 255) << 8 * i;
    }
    return bytes;
}

// Each byte goes into the low bits of 2^23, which is quicker than a conversion.
vec4 byte_values(uint bytes, float zero) {
    precise const vec4 values = float_bits(uvec4(bytes) >> uvec4(0, 8, 16, 24) & 255 | 0x4b000000u) - (8388608.0 + zero);
    return values;
}

// Activations in shared memory are padded after every 32, to avoid bank conflicts.
int bank_padded(int k) { return (k >> 2) + (k >> 5); }

void share_floats(int start, int k, vec4 x, bool inside) {
    if (inside) quads[start + bank_padded(k)] = floatBitsToUint(x);
}

#if INTEGER_DOT
// 32 activations quantised to 8 bits, with one scale. In shared memory they take three quads.
struct Q8Activations { int words[8]; ivec2 sums; float scale; };

// Eight neighbouring threads each bring four of the values.
void share_q8(int start, int k, vec4 x, bool inside) {
    const uvec4 sizes = floatBitsToUint(x) & 0x7fffffffu;  // compared as bits, so that a NaN wins and spreads
    uint top = max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), floatBitsToUint(2e-36));
    EACH(level, 3) top = max(top, floatBitsToUint(of_partner(float_bits(top), 1 << level)));
    const float scale = top < 0x7f800000u ? float_bits(top) * (1.0 / 127) : NAN;  // no byte stands for an infinity
    const uvec4 bytes = (uvec4(ivec4(roundEven(x * (1.0 / scale)))) & 255) << uvec4(0, 8, 16, 24);
    const int quad = start + (k >> 5) * 3;
    if (inside) quads[quad + (k >> 4 & 1)][k >> 2 & 3] = bytes.x | bytes.y | bytes.z | bytes.w;
    if (inside && (k & 31) == 0) quads[quad + 2].x = floatBitsToUint(scale);
}

Q8Activations shared_q8(int start, int k) {
    const int quad = start + (k >> 5) * 3;
    const ivec4 words[2] = {ivec4(quads[quad]), ivec4(quads[quad + 1])};
    Q8Activations x;
    x.sums = ivec2(0);
    x.scale = float_bits(quads[quad + 2].x);
    EACH(j, 8) {
        x.words[j] = words[j / 4][j % 4];
        x.sums[j / 4] += dotPacked4x8EXT(0x01010101, x.words[j]);
    }
    return x;
}
#endif
