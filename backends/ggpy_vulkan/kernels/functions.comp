// Functions within a few units in the last place, with IEEE's results outside their domains.
// Vulkan's own promise much less: sin only to 2^-11, and only from -pi to pi.

bool is_nan(float x) { return (floatBitsToUint(x) & 0x7fffffffu) > 0x7f800000u; }
bool is_finite(float x) { return (floatBitsToUint(x) & 0x7fffffffu) < 0x7f800000u; }
bool all_finite(vec4 x) { return all(lessThan(floatBitsToUint(x) & 0x7fffffffu, uvec4(0x7f800000u))); }
float power_of_two(int exponent) { return float_bits(uint(exponent + 127) << 23); }
float inverse_power(float power) { return float_bits(0x7f000000u - floatBitsToUint(power)); }
float with_sign(float size, uint bits) { return float_bits(floatBitsToUint(size) ^ bits & 0x80000000u); }

#define abs_f32 abs
#define floor_f32 floor

// A device may multiply by the reciprocal. One correction makes 6 / 3 exactly 2.
float divide(float a, float b) {
    precise const float scale = abs(b) > 1e37 ? 0.0625 : 1.0, top = a * scale, bottom = b * scale;
    precise const float rough = top / bottom;
    precise const float better = fma(fma(-rough, bottom, top), 1.0 / bottom, rough);
    return is_finite(better) && rough != 0 ? better : rough;
}

// C's fmod, which is exact: a long division of the significands, 8 bits at a time.
float fmod_f32(float a, float b) {
    const uint x = floatBitsToUint(a) & 0x7fffffffu, y = floatBitsToUint(b) & 0x7fffffffu;
    if (y == 0 || is_nan(b) || !is_finite(a)) return NAN;
    if (x < y) return a;
    const int high = max(int(x >> 23) - 1, 0), low = max(int(y >> 23) - 1, 0);
    const uint divisor = y - (uint(low) << 23);
    uint rest = (x - (uint(high) << 23)) % divisor;
    for (int left = high - low; left > 0; left -= 8) rest = (rest << min(left, 8)) % divisor;
    const int shift = rest == 0 ? low : min(23 - findMSB(rest), low);
    return float_bits((rest << min(shift, 23)) + (uint(low - shift) << 23) | floatBitsToUint(a) & 0x80000000u);
}

// Moves a long sum's latest terms into its total. What the total rounds off stays in `latest` (Kahan).
void compensate(inout float total, inout float latest) {
    precise const float sum = total + latest, rest = latest - (sum - total);
    total = sum;
    latest = is_finite(rest) ? rest : 0.0;
}

float sqrt_f32(float x) { return x < 0 ? NAN : x == 0 || x == INFINITY ? x : sqrt(x); }

float exp_f32(float x) {
    const float held = clamp(x, -104.0, 89.0), twos = roundEven(held * 1.44269504);
    precise const float rest = held - twos * 0.693359375 + twos * 2.12194440e-4;
    precise const float result = exp(rest) * power_of_two(int(twos) >> 1) * power_of_two(int(twos) + 1 >> 1);
    return is_nan(x) ? x : result;
}

float log_f32(float x) {
    const int twos = floatBitsToInt(x) - 0x3f3504f3 >> 23;  // the rest lies between sqrt(1/2) and sqrt(2)
    const float rest = intBitsToFloat(floatBitsToInt(x) - (twos << 23));
    const float ratio = (rest - 1) / (rest + 1), s = ratio * ratio;
    const float series = 2 * ratio * (1 + s * (1.0 / 3 + s * (1.0 / 5 + s * (1.0 / 7 + s * (1.0 / 9)))));
    return x < 0 ? NAN : x == 0 ? -INFINITY : is_finite(x) ? twos * 0.693147181 + series : x;
}

float tanh_f32(float x) {
    const float s = x * x, near_zero = x * ((945 + s * (105 + s)) / (945 + s * (420 + s * 15)));
    const float far = 1 - 2 / (exp_f32(2 * min(abs(x), 10.0)) + 1);
    return is_nan(x) ? x : abs(x) < 0.625 ? near_zero : with_sign(far, floatBitsToUint(x));
}

// sin(x + quarters * pi / 2), for x that is not negative. The angle is reduced in integers, by the
// 64 bits of 2 / pi that matter at its exponent, so that any angle keeps its precision.
float turned_sine(float x, uint quarters) {
    const uint TWO_OVER_PI[7] = {0, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u};
    const uint bits = floatBitsToUint(x), start = max(bits >> 23, 120) - 120, shift = start % 32;
    uvec3 words = uvec3(0);
    EACH(i, 5) if (start / 32 == i) words = uvec3(TWO_OVER_PI[i], TWO_OVER_PI[i + 1], TWO_OVER_PI[i + 2]);
    const uint64_t window = packUint2x32(words.yx) << shift | uint64_t(words.z) >> 32 - shift;
    const uint64_t turns = window * (bits & 0x7fffffu | 0x800000u);  // with 62 bits after the point
    const uvec2 fraction = unpackUint2x32(turns << 2);
    const bool small = x < 0.78;
    const float r = small ? x : (float(int(fraction.y)) + float(fraction.x) * exp2(-32.0)) * (1.57079632679 * exp2(-32.0));
    quarters += small ? 0 : uint(turns + (1ul << 61) >> 62);
    const float s = r * r;
    const float sine = r + r * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s * (1.0 / 362880))));
    const float cosine = 1 + s * (-0.5 + s * (1.0 / 24 + s * (-1.0 / 720 + s * (1.0 / 40320 - s * (1.0 / 3628800)))));
    return is_finite(x) ? with_sign((quarters & 1) == 0 ? sine : cosine, quarters << 30) : NAN;
}

float sin_f32(float x) { return with_sign(turned_sine(abs(x), 0), floatBitsToUint(x)); }
float cos_f32(float x) { return turned_sine(abs(x), 1); }

// log(1 + exp(x)). Dividing by what the sum kept of a small term undoes its rounding.
float softplus(float x) {
    precise const float term = exp_f32(-abs(x)), sum = 1 + term, kept = sum - 1;
    return (x > 0 ? x : 0) + (kept == 0 ? term : log_f32(sum) * (term / kept));
}

int to_i32(float x) { return is_nan(x) ? 0 : x >= 2147483648.0 ? 0x7fffffff : int(max(x, -2147483648.0)); }

// The power of two that brings a row's largest value near 2^14, where f16 is safe and precise.
float f16_scale(float largest) { return power_of_two(141 - clamp(int(floatBitsToUint(largest) >> 23), 32, 254)); }

// Multiplies by two powers of two, whose own product may lie outside the range of f32.
float times_powers(float x, float a, float b) {
    const int twos = (floatBitsToInt(a) >> 23) + (floatBitsToInt(b) >> 23) - 254;
    precise const float result = x * power_of_two(twos >> 1) * power_of_two(twos + 1 >> 1);
    return result;
}
