// Split-K. Each block stores its partial sums, and the last to finish adds them all in a fixed order. No
// block waits for another, so any schedule works and gives the same bits. Without device-scope fences, the
// kernel is launched a second time, and only that launch is REDUCING.
#if $fenced
#define REDUCING false
POINTER(16) coherent buffer Part { vec4 values; };
#else
#define REDUCING (reducing != 0)
#define arrives_last(counter, splits) REDUCING
POINTER(16) buffer Part { vec4 values; };
#endif

// Threads' quads lie side by side. A block has `count` for each thread.
Part part_of(address parts, int block, int count, int quad) {
    return Part(parts + (address(block * count + quad) * THREADS + thread) * 16);
}

#if $fenced
// Whether this block is the last of `splits`. It leaves the counter at zero, and takes `quads[0]`.
bool arrives_last(address counter, int splits) {
    memoryBarrierBuffer();
    barrier();
    if (thread == 0) {
        memoryBarrierBuffer();
        quads[0].x = atomicAdd(WordOut(counter).bits, 1);
        if (quads[0].x == splits - 1) atomicExchange(WordOut(counter).bits, 0);
        memoryBarrierBuffer();
    }
    barrier();
    if (quads[0].x != splits - 1) return false;
    memoryBarrierBuffer();
    return true;
}
#endif
