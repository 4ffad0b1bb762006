// Blocks that share out a sum. Each leaves its part in memory, and the last to finish adds them all
// in a fixed order. No block waits for another, so any schedule works and gives the same bits.
// Without fences across the device, the kernel is launched again, and only that launch is JOINING.
#if $fenced
#define JOINING false
POINTER(16) coherent buffer Part { vec4 values; };
#else
#define JOINING (joining != 0)
#define arrives_last(counter, shares) JOINING
POINTER(16) buffer Part { vec4 values; };
#endif

// Threads' quads lie side by side. A block has `count` for each thread.
Part part_of(address parts, int block, int count, int quad) {
    return Part(parts + (address(block * count + quad) * THREADS + thread) * 16);
}

#if $fenced
// Whether this block is the last of `shares`. It leaves the counter at zero, and takes `quads[0]`.
bool arrives_last(address counter, int shares) {
    memoryBarrierBuffer();
    barrier();
    if (thread == 0) {
        memoryBarrierBuffer();
        quads[0].x = atomicAdd(WordOut(counter).bits, 1);
        if (quads[0].x == shares - 1) atomicExchange(WordOut(counter).bits, 0);
        memoryBarrierBuffer();
    }
    barrier();
    if (quads[0].x != shares - 1) return false;
    memoryBarrierBuffer();
    return true;
}
#endif
