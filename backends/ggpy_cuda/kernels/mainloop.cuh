// A tile's matmuls on tensor cores. The weights are the M operand and pass through registers, where quantised ones
// are decoded. The activations are the N operand, so a tile may have any multiple of 8 rows. Each warp brings its
// own weights, and the warps meet only at the mbarriers of the activations.

constexpr int WARPS = THREADS / 32;

// A barrier for each COUNT neighbouring warps.
template <int COUNT> DEVICE void sync_warps() {
    if constexpr (COUNT == 1) __syncwarp();
    else asm volatile("bar.sync %0, %1;" :: "r"(1 + threadIdx.x / (32 * COUNT)), "n"(32 * COUNT) : "memory");
}

// A ring buffer at the start of shared memory. Each stage has SLICES slices, and a slice has 128 bytes of each row.
// The warps take turns to fill it, with TMA or else with cp.async. It takes a warp about 50 ns to start a TMA copy.
template <int ROWS, int SLICES_, int STAGES, bool TMA> struct ActivationRing {
    typedef StageBarriers<STAGES, TMA> Barriers;
    static constexpr int SLICES = SLICES_, SLICE_BYTES = ROWS * 128, BYTES = STAGES * SLICES * SLICE_BYTES;
    static constexpr int LAG = STAGES > 3;  // a stage is refilled this much later, when other warps have left it too

    const unsigned char* first_slice;
    int64 pitch;  // between slices in global memory
    word count, nbytes;
    word warp = uniform_warp();

    static DEVICE unsigned char* stage(word number) { return shared + number % STAGES * (SLICES * SLICE_BYTES); }

    static DEVICE void open() {
        Barriers::prepare(TMA ? 1 : 32, WARPS);
        if constexpr (TMA) fence_async_proxy();
        __syncthreads();
    }

    static DEVICE void close() {
        __syncthreads();
        Barriers::invalidate();
    }

    DEVICE void fill(word number) const {
        const unsigned char* const from = first_slice + number * SLICES * pitch;
        if constexpr (!TMA) {
            EACH(slice, SLICES) EACH(i, ROWS / 4) if (const word at = i * 512 + threadIdx.x % 32 * 16; at < nbytes) {
                cp_async<16>(stage(number) + slice * SLICE_BYTES + at, from + slice * pitch + at);
            }
            cp_async_arrive(Barriers::full(number));
        } else if (threadIdx.x % 32 == 0) {
            expect_bytes(Barriers::full(number), SLICES * nbytes);
            EACH(slice, SLICES) bulk_copy(stage(number) + slice * SLICE_BYTES, from + slice * pitch, nbytes, Barriers::full(number));
        }
        __syncwarp();
    }

    DEVICE void start() const {
        for (word number = warp; number < min(count, (word)STAGES); number += WARPS) fill(number);
    }

    static DEVICE bool started() { return phase_ended<false>(Barriers::full(0), 0); }

    DEVICE void release(word number) const {
        if (number + STAGES >= count + LAG) return;
        Barriers::leave(number);
        if (const word left = number - LAG; number >= LAG && left % WARPS == warp) Barriers::wait_empty(left), fill(left + STAGES);
    }
};

// A stream of weights, and a warp's sums for 16 of the tile's columns, in the layout of an MMA's result.
template <class Tile, class Stream_, int BAND> struct Product {
    typedef Stream_ Stream;

    Stream stream;
    float sums[Tile::ROWS / 2] = {};

    static DEVICE int warp_column() { return (BAND * WARPS + threadIdx.x / 32) * 16; }

    template <class Buffer>
    DEVICE Product(const Tile& tile, Buffer buffer, index offset) : stream(buffer, offset, tile.first_column + warp_column()) {}

    DEVICE void stage_sums(const Tile& tile, float* to) const {
        const int row = threadIdx.x % 4 * 2;
        to += Tile::staged_row(row) + warp_column() + threadIdx.x % 32 / 4;
        EACH(i, Tile::ROWS / 2) if (row + i / 4 * 8 < tile.rows.count) to[Tile::staged_row(i / 4 * 8 + i % 2) + i / 2 % 2 * 8] = sums[i];
    }
};

// Two ways to multiply a batch of fragments by its half of a slice. With one pass, the fragments meet two
// neighbouring quarters of the line. With more, the first meets the activations' first parts and their rests.
template <int PASSES> constexpr DEVICE int quarter_of(int half, int i) { return PASSES == 1 ? 2 * half + i : half + i % 2 * 2; }
template <int PASSES> constexpr DEVICE int fragment_of(int i) { return PASSES == 1 ? i : i / 2; }

template <int ROWS> struct MmaSync {
    static constexpr bool ASYNC = false;

    template <int PASSES, bool BFLOAT, int COUNT, class... Products>
    static DEVICE void multiply(word (&a)[COUNT][2][4], unsigned char* stage, int slice, int half, Products&... products) {
        const int lane = threadIdx.x % 32, chunk = 2 * quarter_of<PASSES>(half, lane / 16) + lane / 8 % 2;
        EACH(n, ROWS / 8) {
            word b[4];
            ldmatrix(b, stage + (slice * ROWS + 8 * n + lane % 8) * 128 + (chunk ^ lane % 8) * 16);
            EACH(i, PASSES == 3 ? 3 : 2) {
                int at = 0;
                (mma_sync<BFLOAT>(products.sums + 4 * n, products.sums + 4 * n + 2, a[at++][fragment_of<PASSES>(i)], b + i % 2 * 2), ...);
            }
        }
        __syncwarp();
    }

    template <class... Products> static DEVICE void finish(Products&...) {}
};

#if __CUDA_ARCH__ == 900

// A batch runs while the next one is decoded.
template <int ROWS> struct Wgmma {
    static constexpr bool ASYNC = true;

    template <int PASSES, bool BFLOAT, int COUNT, class... Products>
    static DEVICE void multiply(word (&a)[COUNT][2][4], unsigned char* stage, int slice, int half, Products&... products) {
        const word address = shared_address(stage) / 16 + slice * ROWS * 8;
        EACH(at, COUNT) EACH(i, PASSES == 2 ? 1 : 2) pin(a[at][i]);
        wgmma_fence();
        EACH(i, PASSES == 3 ? 3 : 2) {
            int at = 0;
            const int64 b = matrix_descriptor(address + 2 * quarter_of<PASSES>(half, i));
            (wgmma_async<ROWS, BFLOAT, false>(products.sums, a[at++][fragment_of<PASSES>(i)], b), ...);
        }
        wgmma_commit(), wgmma_wait<1>();
    }

    template <class... Products> static DEVICE void finish(Products&... products) {
        wgmma_wait<0>();
        (pin(products.sums), ...);
    }
};

#endif

// Products that share their activations. Each warp has STAGES K iterations of its weights in flight or in shared
// memory. While the previous kernel runs, only THROTTLE are in flight, so as not to take its bandwidth. The first
// warp goes on to the PDL wait, and the arrival of its activations ends the throttling.
template <class Cores, class Ring, int STAGES, int THROTTLE, class Tile, class First, class... Rest>
DEVICE void mainloop(const Tile& tile, const void* activations, index rows, First& first, Rest&... rest) {
    typedef typename First::Stream Stream;
    constexpr int SLICES = Stream::BATCHES / 2, STAGE_BYTES = (Stream::STAGE_BYTES + ... + Rest::Stream::STAGE_BYTES);
    constexpr int SHARERS = Stream::SHARERS;
    const int start = tile.first_of(Stream::K_ITERATIONS, tile.split), count = tile.first_of(Stream::K_ITERATIONS, tile.split + 1) - start;
    const auto each_stream = [&](word number, auto use) {
        unsigned char* stage = shared + Ring::BYTES + (threadIdx.x / (32 * SHARERS) * STAGES + number % STAGES) * (SHARERS * STAGE_BYTES);
        int at = 0;
        use(first.stream, stage, at), stage += SHARERS * Stream::STAGE_BYTES;
        ((use(rest.stream, stage, ++at), stage += SHARERS * Rest::Stream::STAGE_BYTES), ...);
    };
    const auto copy = [&](int number) {
        if (number < count) each_stream(number, [&](auto& stream, unsigned char* stage, int) { stream.copy(stage, start + number); });
        cp_async_commit();
    };
    const Ring ring{(const unsigned char*)activations + ((int64)start * SLICES * rows + tile.rows.first) * 128, (int64)rows * 128, word(count * SLICES / Ring::SLICES), word(tile.rows.count * 128)};

    Ring::open();
#pragma unroll 1
    for (int number = 0; number < STAGES; ++number) {
        if (THROTTLE < STAGES && number < count && ring.warp > 0 && !Ring::started()) cp_async_wait<THROTTLE - 1>();
        copy(number);
    }
    pdl_wait();
    ring.start();
    Cores::finish(first, rest...);
#pragma unroll 1
    for (int number = 0; number < count; ++number) {
        cp_async_wait<STAGES - 1>();
        sync_warps<SHARERS>();
        EACH(batch, Stream::BATCHES) {
            word a[1 + sizeof...(Rest)][2][4];
            each_stream(number, [&](auto& stream, unsigned char* stage, int at) { stream.fragments(a[at], stage, start + number, batch); });
            const word stage = number * (SLICES / Ring::SLICES) + batch / (2 * Ring::SLICES);
            const int within = batch % (2 * Ring::SLICES);
            if (within == 0) Ring::Barriers::wait_full(stage);
            Cores::template multiply<Stream::PASSES, Stream::BFLOAT>(a, Ring::stage(stage), within / 2, batch % 2, first, rest...);
            if (batch == Stream::LAST_READ) sync_warps<SHARERS>(), copy(number + STAGES);
            if (Cores::ASYNC ? within == 0 && stage > 0 : within == 2 * Ring::SLICES - 1) ring.release(stage - Cores::ASYNC);
        }
    }
    Cores::finish(first, rest...);
    Ring::close();
}
