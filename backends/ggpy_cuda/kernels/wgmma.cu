// The wgmma instruction for one tile width and type, as pipeline.cuh declares it.
template <> DEVICE void wgmma_async<$columns, $bfloat>(float (&sums)[2][$columns / 4], int64 a, int64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n${columns}k16.f32.$type.$type {$sums}, $a, $b, 1, 1, 1, 0, 0;"
                 : $operands : "l"(a), "l"(b) : "memory");
}
