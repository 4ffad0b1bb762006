// The types, loads, stores and reductions that generated statements use.

typedef float f32;
typedef int i32;
struct f16 { unsigned short bits; };
struct bf16 { unsigned short bits; };

#define INFINITY_F32 __uint_as_float(0x7f800000)

constexpr DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr DEVICE int least(int a, int b) { return a < b ? a : b; }

// An index that is not negative, which divides more quickly.
DEVICE word natural(int x) { return x; }
DEVICE unsigned long long natural(int64 x) { return x; }

DEVICE float float_bits(word bits) { return __uint_as_float(bits); }
DEVICE float scalar_f32(int64 bits) { return float_bits((word)bits); }
DEVICE int scalar_i32(int64 bits) { return (int)bits; }

DEVICE float widen(f32 x) { return x; }
DEVICE int widen(i32 x) { return x; }
DEVICE float widen(f16 x) { return half_bits(x.bits); }
DEVICE float widen(bf16 x) { return float_bits((word)x.bits << 16); }

DEVICE void assign(f32& to, float x) { to = x; }
DEVICE void assign(i32& to, int x) { to = x; }
DEVICE void assign(f16& to, float x) { to.bits = to_half_bits(x); }
DEVICE void assign(bf16& to, float x) { to.bits = to_bfloat_bits(x); }

DEVICE float round_f16(float x) { return widen(f16{to_half_bits(x)}); }
DEVICE float round_bf16(float x) { return widen(bf16{to_bfloat_bits(x)}); }
DEVICE int to_i32(float x) { return __float2int_rz(x); }

#define abs_f32 fabsf
#define floor_f32 floorf
#define fmod_f32 fmodf
#define sqrt_f32 sqrtf
#define exp_f32 expf
#define log_f32 logf
#define tanh_f32 tanhf
#define sin_f32 sinf
#define cos_f32 cosf

template <class T> DEVICE auto element(const T* buffer, index at) { return widen(buffer[at]); }

template <class T, int N> struct alignas(least(sizeof(T) * N, 16)) Pack { T at[N]; };

// A vector load of N values. The pointer is aligned to their size, or to 16 bytes.
template <int N, class Value, class T> DEVICE void read_vector(Value* to, const T* from) {
    const Pack<T, N> pack = *(const Pack<T, N>*)from;
    EACH(i, N) to[i] = widen(pack.at[i]);
}

template <int N, class Value, class T> DEVICE void write_vector(T* to, const Value* from) {
    Pack<T, N> pack;
    EACH(i, N) assign(pack.at[i], from[i]);
    *(Pack<T, N>*)to = pack;
}

struct Sum { static DEVICE float of(float a, float b) { return a + b; } };
struct Largest { static DEVICE float of(float a, float b) { return fmaxf(a, b); } };

// An all-reduce over each LANES neighbouring threads. Each reduction of a kernel has its own ID, and so its
// own shared memory, which saves a second barrier.
template <class Op, int LANES, int... ID> DEVICE float reduce(float x) {
#pragma unroll
    for (int distance = least(LANES, 32) / 2; distance; distance /= 2) x = Op::of(x, __shfl_xor_sync(~0u, x, distance));
    if constexpr (LANES > 32) {
        __shared__ float of_warp[32];
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
        __syncthreads();
        const float* own = of_warp + threadIdx.x / LANES * (LANES / 32);
        x = own[0];
        EACH(warp, LANES / 32 - 1) x = Op::of(x, own[warp + 1]);
    }
    return x;
}
