// One shape of the wgmma instruction, as pipeline.cuh declares it.
template <> DEVICE void wgmma_async<$n, $bfloat, $transposed>(float (&d)[$n / 2], $a_parameter, int64 b, bool adds) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, $adds, 0; wgmma.mma_async.sync.aligned.m64n${n}k16.f32.$type.$type {$d}, $a, $b, p, 1, 1, $transposes; }"
                 : $d_operands : "r"((word)adds), "l"(b), $a_operands : "memory");
}
