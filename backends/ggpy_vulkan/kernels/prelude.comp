#version 460
#define THREADS $threads
#define SUBGROUP $subgroup
#define STORAGE_16BIT $storage_16bit
#define INTEGER_DOT $integer_dot

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#if SUBGROUP > 1
#extension GL_KHR_shader_subgroup_shuffle : require
#endif
#if STORAGE_16BIT
#extension GL_EXT_shader_16bit_storage : require
#endif
#if INTEGER_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#if $matrices
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#endif
#extension GL_EXT_spirv_intrinsics : require
spirv_execution_mode(capabilities = [4466], 4461, 32);  // SignedZeroInfNanPreserve

layout(local_size_x = THREADS) in;

#define index $index
#define natural $natural
#define address uint64_t
#define EACH(i, n) [[unroll]] for (int i = 0; i < (n); ++i)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define float_bits uintBitsToFloat
#define scalar_f32(bits) intBitsToFloat(int(bits))
#define scalar_i32 int
#define INFINITY float_bits(0x7f800000u)
#define NAN float_bits(0x7fc00000u)

shared uvec4 quads[$quads];

int thread;  // in the block; neighbours share a subgroup
