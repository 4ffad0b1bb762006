// A ring buffer of STAGES stages of FLOATS at the start of shared memory, filled AHEAD stages early. `fill`
// copies FIRST floats from one address and the rest from another. All threads call every function.

template <int FLOATS, int STAGES> struct Stages {
    static constexpr int AHEAD = STAGES > 1 ? STAGES - 1 : 1;

    static DEVICE float* stage(word number) { return (float*)shared + number % STAGES * FLOATS; }
    static DEVICE float* end() { return (float*)shared + STAGES * FLOATS; }
};

template <int FLOATS, int STAGES> struct CpAsyncRing : Stages<FLOATS, STAGES> {
    template <int COUNT> static DEVICE void copy(float* to, const float* from) {
        EACH(iteration, ceil_div(COUNT, 4 * THREADS)) {
            const int at = 4 * (iteration * THREADS + threadIdx.x);
            if ((iteration + 1) * 4 * THREADS > COUNT && at >= COUNT) break;
#if __CUDA_ARCH__ >= 800
            cp_async_16(to + at, from + at, true);
#else
            *(Pack<float, 4>*)(to + at) = *(const Pack<float, 4>*)(from + at);
#endif
        }
    }

    static DEVICE void prepare() {}

    template <int FIRST> static DEVICE void fill(word number, bool present, const float* first, const float* rest) {
        float* const to = CpAsyncRing::stage(number);
        if (present) copy<FIRST>(to, first), copy<FLOATS - FIRST>(to + FIRST, rest);
        cp_async_commit();
    }

    static DEVICE void await(word) {
        cp_async_wait<CpAsyncRing::AHEAD - 1>();
        __syncthreads();
    }
};

#if __CUDA_ARCH__ >= 900

// TMA counts the bytes that have arrived on an mbarrier for each stage.
template <int FLOATS, int STAGES> struct TmaRing : Stages<FLOATS, STAGES> {
    static DEVICE word barrier(word number) {
        __shared__ int64 barriers[STAGES];
        return shared_address(barriers + number % STAGES);
    }

    static DEVICE void prepare() {
        if (threadIdx.x < STAGES) prepare_barrier(barrier(threadIdx.x));
        fence_async_proxy();
        __syncthreads();
    }

    template <int FIRST> static DEVICE void fill(word number, bool present, const float* first, const float* rest) {
        if (!present || threadIdx.x != THREADS - 1) return;
        expect_bytes(barrier(number), 4 * FLOATS);
        bulk_copy(TmaRing::stage(number), first, 4 * FIRST, barrier(number));
        bulk_copy(TmaRing::stage(number) + FIRST, rest, 4 * (FLOATS - FIRST), barrier(number));
    }

    static DEVICE void await(word number) {
        while (!phase_ended<true>(barrier(number), number / STAGES % 2)) {}
    }
};

#endif
