// Four values, fetched as they lie and widened later, so that nothing waits for the load.
uvec4 fetch_run_f32(address p, index at, int left) { return Quad(p + address(at) * 4).bits; }
uvec4 fetch_run_f16(address p, index at, int left) { return Pair(p + address(at) * 2).bits.xyxy; }
#define fetch_run_bf16 fetch_run_f16
#define widen_run_f32 float_bits
#define widen_run_f16(bits) widen_f16(bits.xy)
#define widen_run_bf16(bits) widen_bf16(bits.xy)

// From any place, of which only `left` values exist. These come as f32.
#define fetch_any_f32(p, at, left) floatBitsToUint(read_loose_f32(p, at, left))
#define fetch_any_f16(p, at, left) floatBitsToUint(read_loose_f16(p, at, left))
#define fetch_any_bf16(p, at, left) floatBitsToUint(read_loose_bf16(p, at, left))
