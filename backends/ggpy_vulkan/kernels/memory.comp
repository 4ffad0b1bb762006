// Loads and stores. `at` counts elements, and is a multiple of four for a quad.

#define POINTER(alignment) layout(buffer_reference, std430, buffer_reference_align = alignment)
POINTER(4) restrict readonly buffer Word { uint bits; };
POINTER(8) restrict readonly buffer Pair { uvec2 bits; };
POINTER(16) restrict readonly buffer Quad { uvec4 bits; };
// For memory that the kernel writes, and may read too.
POINTER(4) buffer WordOut { uint bits; };
POINTER(8) buffer PairOut { uvec2 bits; };
POINTER(16) buffer QuadOut { uvec4 bits; };
// For memory in which a block's threads leave values for each other.
POINTER(8) coherent buffer SharedPair { uvec2 bits; };

// A byte or two, from the word around them.
uint read_bits(address place, int count) {
    return bitfieldExtract(Word(place & ~3ul).bits, int(uint(place) & 3) * 8, count);
}

#if STORAGE_16BIT
POINTER(2) restrict readonly buffer Short { uint16_t bits; };
POINTER(2) buffer ShortOut { uint16_t bits; };
void write_short(address place, uint bits) { ShortOut(place).bits = uint16_t(bits); }
#else
// Another thread may be writing the other half of the word.
void write_short(address place, uint bits) {
    WordOut word = WordOut(place & ~3ul);
    uint expected, found = 0;
    do {
        expected = found;
        found = atomicCompSwap(word.bits, expected, bitfieldInsert(expected, bits, int(uint(place) & 2) * 8, 16));
    } while (found != expected);
}
#endif

float half_bits(uint bits) { return unpackHalf2x16(bits).x; }

// To nearest, ties to even. packHalf2x16 may round either way.
uint to_f16_bits(float x) {
    const uint bits = floatBitsToUint(x), size = bits & 0x7fffffffu;
    const uint normal = min((size - 0x38000000u + 0xfffu + (size >> 13 & 1)) >> 13, 0x7c00u);
    const uint subnormal = uint(roundEven(min(float_bits(size), 1.0) * 16777216.0));
    return bits >> 16 & 0x8000u | (size > 0x7f800000u ? 0x7e00u : size < 0x38800000u ? subnormal : normal);
}

uint to_bf16_bits(float x) {
    const uint bits = floatBitsToUint(x);
    return (bits & 0x7fffffffu) > 0x7f800000u ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

float round_f16(float x) { return half_bits(to_f16_bits(x)); }
float round_bf16(float x) { return float_bits(to_bf16_bits(x) << 16); }

vec4 widen_f16(uvec2 bits) { return vec4(unpackHalf2x16(bits.x), unpackHalf2x16(bits.y)); }
vec4 widen_bf16(uvec2 bits) { return float_bits(uvec4(bits << 16, bits & 0xffff0000u).xzyw); }

float read_f32(address p, index at) { return float_bits(Word(p + address(at) * 4).bits); }
int read_i32(address p, index at) { return int(Word(p + address(at) * 4).bits); }
float read_f16(address p, index at) { return half_bits(read_bits(p + address(at) * 2, 16)); }
float read_bf16(address p, index at) { return float_bits(read_bits(p + address(at) * 2, 16) << 16); }

vec4 read_quad_f32(address p, index at) { return float_bits(Quad(p + address(at) * 4).bits); }
ivec4 read_quad_i32(address p, index at) { return ivec4(Quad(p + address(at) * 4).bits); }
vec4 read_quad_f16(address p, index at) { return widen_f16(Pair(p + address(at) * 2).bits); }
vec4 read_quad_bf16(address p, index at) { return widen_bf16(Pair(p + address(at) * 2).bits); }

// Four values from any place, of which only `left` exist.
#define READ_LOOSE(name, read) \
    vec4 name(address p, index at, int left) { \
        vec4 values; \
        EACH(i, 4) values[i] = read(p, at + min(i, left - 1)); \
        return mix(vec4(0), values, lessThan(ivec4(0, 1, 2, 3), ivec4(left))); \
    }
READ_LOOSE(read_loose_f32, read_f32)
READ_LOOSE(read_loose_f16, read_f16)
READ_LOOSE(read_loose_bf16, read_bf16)

float read_again(address p, index at) { return float_bits(WordOut(p + address(at) * 4).bits); }
vec4 read_quad_again(address p, index at) { return float_bits(QuadOut(p + address(at) * 4).bits); }

void write_f32(address p, index at, float x) { WordOut(p + address(at) * 4).bits = floatBitsToUint(x); }
void write_i32(address p, index at, int x) { WordOut(p + address(at) * 4).bits = uint(x); }
void write_f16(address p, index at, float x) { write_short(p + address(at) * 2, to_f16_bits(x)); }
void write_bf16(address p, index at, float x) { write_short(p + address(at) * 2, to_bf16_bits(x)); }

#define NARROWED(bits_of, x) uvec2(bits_of(x[0]) | bits_of(x[1]) << 16, bits_of(x[2]) | bits_of(x[3]) << 16)
void write_quad_f32(address p, index at, vec4 x) { QuadOut(p + address(at) * 4).bits = floatBitsToUint(x); }
void write_quad_i32(address p, index at, ivec4 x) { QuadOut(p + address(at) * 4).bits = uvec4(x); }
void write_quad_f16(address p, index at, vec4 x) { PairOut(p + address(at) * 2).bits = NARROWED(to_f16_bits, x); }
void write_quad_bf16(address p, index at, vec4 x) { PairOut(p + address(at) * 2).bits = NARROWED(to_bf16_bits, x); }

// In shared memory, `at` counts floats and `quad` quads.
float shared_float(int at) { return float_bits(quads[at >> 2][at & 3]); }
vec4 shared_quad(int quad) { return float_bits(quads[quad]); }
void share(int at, float x) { quads[at >> 2][at & 3] = floatBitsToUint(x); }
void share(int at, vec4 x) { quads[at >> 2] = floatBitsToUint(x); }
