template <> DEVICE void multiply_lines<$columns, $bfloat>(float (&sums)[2][$columns / 4], int64 a, int64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n${columns}k16.f32.$type.$type {$sums}, $a, $b, 1, 1, 1, 0, 0;"
                 : $operands : "l"(a), "l"(b) : "memory");
}
