// Stages of FLOATS at the start of shared memory, which are filled in turn, AHEAD of their use.
// `fill` brings FIRST floats from one place and the rest from another. All threads call everything.

template <int FLOATS, int STAGES> struct Stages {
    static constexpr int AHEAD = STAGES > 1 ? STAGES - 1 : 1;

    static DEVICE float* stage(word number) { return (float*)shared + number % STAGES * FLOATS; }
    static DEVICE float* end() { return (float*)shared + STAGES * FLOATS; }
};

template <int FLOATS, int STAGES> struct ByThreads : Stages<FLOATS, STAGES> {
    template <int COUNT> static DEVICE void copy(float* to, const float* from) {
        EACH(trip, ceil_div(COUNT, 4 * THREADS)) {
            const int at = 4 * (trip * THREADS + threadIdx.x);
            if ((trip + 1) * 4 * THREADS > COUNT && at >= COUNT) break;
#if __CUDA_ARCH__ >= 800
            start_copy(to + at, from + at, true);
#else
            *(Pack<float, 4>*)(to + at) = *(const Pack<float, 4>*)(from + at);
#endif
        }
    }

    static DEVICE void prepare() {}

    template <int FIRST> static DEVICE void fill(word number, bool present, const float* first, const float* rest) {
        float* const to = ByThreads::stage(number);
        if (present) copy<FIRST>(to, first), copy<FLOATS - FIRST>(to + FIRST, rest);
        commit_copies();
    }

    static DEVICE void await(word) {
        await_copies<ByThreads::AHEAD - 1>();
        __syncthreads();
    }
};

#if __CUDA_ARCH__ >= 900

// The copy engine counts the bytes that have arrived on a barrier for each stage.
template <int FLOATS, int STAGES> struct ByEngine : Stages<FLOATS, STAGES> {
    static DEVICE word barrier(word number) {
        __shared__ int64 barriers[STAGES];
        return shared_address(barriers + number % STAGES);
    }

    static DEVICE void copy(float* to, const float* from, int count, word barrier) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     :: "r"(shared_address(to)), "l"(from), "r"(4 * count), "r"(barrier) : "memory");
    }

    static DEVICE void prepare() {
        if (threadIdx.x < STAGES) prepare_barrier(barrier(threadIdx.x));
        asm volatile("fence.proxy.async;" ::: "memory");
        __syncthreads();
    }

    template <int FIRST> static DEVICE void fill(word number, bool present, const float* first, const float* rest) {
        if (!present || threadIdx.x != THREADS - 1) return;
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(barrier(number)), "r"(4 * FLOATS) : "memory");
        copy(ByEngine::stage(number), first, FIRST, barrier(number));
        copy(ByEngine::stage(number) + FIRST, rest, FLOATS - FIRST, barrier(number));
    }

    static DEVICE void await(word number) {
        while (!phase_ended<true>(barrier(number), number / STAGES % 2)) {}
    }
};

#endif
