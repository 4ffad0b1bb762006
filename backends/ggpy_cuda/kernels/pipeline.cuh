// What the kernels that feed tensor cores through a ring buffer share.

// Each stage has an mbarrier that says it is full, and one that says its readers have left. A kernel's rings differ
// in ID. Stages are numbered without end, and wrap round the ring.
template <int STAGES, bool SUSPEND, int ID = 0> struct StageBarriers {
    static DEVICE word barrier(word at) {
        __shared__ int64 barriers[2 * STAGES];
        return shared_address(barriers) + 8 * at;
    }

    static DEVICE word full(word number) { return barrier(number % STAGES); }
    static DEVICE word empty(word number) { return barrier(STAGES + number % STAGES); }
    static DEVICE void wait_full(word number) { while (!phase_ended<SUSPEND>(full(number), number / STAGES % 2)) {} }
    static DEVICE void wait_empty(word number) { while (!phase_ended<SUSPEND>(empty(number), number / STAGES % 2)) {} }
    static DEVICE void leave(word number) { if (threadIdx.x % 32 == 0) barrier_arrive(empty(number)); }

    // A block-wide barrier must follow.
    static DEVICE void prepare(word filling_threads, word reading_warps) {
        if (threadIdx.x < 2 * STAGES) prepare_barrier(barrier(threadIdx.x), threadIdx.x < STAGES ? filling_threads : reading_warps);
    }

    static DEVICE void invalidate() { if (threadIdx.x < 2 * STAGES) invalidate_barrier(barrier(threadIdx.x)); }
};

// The warp's number, which the compiler then knows to be uniform.
DEVICE word uniform_warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

#if __CUDA_ARCH__ == 900

// D[64 x N] += A B, with A in registers or in shared memory. B is K-major unless TRANSPOSED. Inline assembly needs
// each register spelled out, so wgmma.cu defines those that a kernel uses.
template <int N, bool BFLOAT, bool TRANSPOSED> DEVICE void wgmma_async(float (&d)[N / 2], const word (&a)[4], int64 b, bool adds = true);
template <int N, bool BFLOAT, bool TRANSPOSED> DEVICE void wgmma_async(float (&d)[N / 2], int64 a, int64 b, bool adds = true);

// Of swizzled lines of 128 bytes, in groups of eight. A transposed operand has its next 64 columns `slice_bytes` on.
DEVICE int64 matrix_descriptor(word address_in_chunks, word slice_bytes = 16) {
    return (int64)(address_in_chunks + (slice_bytes / 16 << 16)) | 64ll << 32 | 1ll << 62;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// Keeps the compiler from moving work on these registers to where the tensor cores own them.
template <int N> DEVICE void pin(float (&x)[N]) { EACH(i, N) asm volatile("" : "+f"(x[i]) :: "memory"); }
template <int N> DEVICE void pin(word (&x)[N]) { EACH(i, N) asm volatile("" : "+r"(x[i]) :: "memory"); }

#endif
