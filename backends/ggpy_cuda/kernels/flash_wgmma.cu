// Flash attention's two matmuls with wgmma. They only start here, and `wait` ends all but the last PENDING.
struct Cores {
    static constexpr bool SKIPS = false;
    static constexpr int WIDTH = 64 * ValueTile::SLICES;
    static constexpr int N = WIDTH == 256 ? 128 : WIDTH;  // one instruction must fit in the registers that a thread starts with
    typedef float Sums[WIDTH / 2];

    static DEVICE void score(Scores& scores, QueryTile queries, KeyTile keys) {
        const word a = shared_address(queries.start) / 16, b = shared_address(keys.start) / 16;
        pin(scores);
        wgmma_fence();
        EACH(k, SIZE / 16) {
            const auto part = [&](word tile, int slice_bytes) { return matrix_descriptor(tile + k / 4 * slice_bytes / 16 + k % 4 * 2); };
            wgmma_async<KEYS, false, false>(scores, part(a, QueryTile::SLICE_BYTES), part(b, KeyTile::SLICE_BYTES), k > 0);
        }
        wgmma_commit();
    }

    static DEVICE void add(Sums& sums, Weights& weights, ValueTile values) {
        const word b = shared_address(values.start) / 16;
        pin(sums);
        EACH(k, KEYS / 16) pin(weights[k]);
        wgmma_fence();
        EACH(k, KEYS / 16) EACH(part, WIDTH / N) {
            const int64 own = matrix_descriptor(b + k * 128 + part * 2 * ValueTile::SLICE_BYTES / 16, ValueTile::SLICE_BYTES);
            wgmma_async<N, false, true>(((float (*)[N / 2])sums)[part], weights[k], own);
        }
        wgmma_commit();
    }

    template <int PENDING, int COUNT> static DEVICE void wait(float (&result)[COUNT]) { wgmma_wait<PENDING>(), pin(result); }

    // Lets wgmma see ordinary writes to shared memory.
    static DEVICE void publish() { fence_async_proxy(); }

    // The producers hand their registers to the consumers.
    template <bool CONSUMER> static DEVICE void take_registers() {
        if constexpr (CONSUMER) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"($consumer_registers));
        else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"($producer_registers));
    }
};
