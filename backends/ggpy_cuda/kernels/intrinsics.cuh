// The instructions that need inline PTX. With these, no kernel needs a header of the toolkit.

#define DEVICE __device__ __forceinline__
#define EACH(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)

typedef unsigned int word;
typedef long long int64;

extern __shared__ __align__(1024) unsigned char shared[];

// Programmatic dependent launch (PDL). Nearly every kernel first lets the next one start, where it fits.
DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the previous kernel. Before this, a kernel writes nothing, and reads only consts, inputs and old
// states. Every block must call it, since the next kernel waits for this one alone.
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// All that a filler block does (see occupancy.py). It stays until the slots that the previous kernel freed
// have been taken. A sleep alone may end at once.
DEVICE void hold_sm_slot(int64 cycles) {
    pdl_wait();
    pdl_launch_dependents();
    for (const int64 start = clock64(); clock64() - start < cycles;) __nanosleep(20);
}

// Adds to a counter, and returns its earlier value. What the blocks that added earlier wrote up to their last
// barrier is then visible.
DEVICE word arrive(word* counter, word amount) {
    word before;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(amount) : "memory");
    return before;
}

DEVICE word load_acquire(const word* counter) {
    word value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
    return value;
}

// The same pointer. The compiler computes it once, outside a loop, and does not fold later offsets into its terms.
template <class T> DEVICE T* opaque(T* pointer) {
    asm("" : "+l"(pointer));
    return pointer;
}

DEVICE word opaque(word offset) {
    asm("" : "+r"(offset));
    return offset;
}

// Within one unit in the last place, and without the branch that a division has.
DEVICE float reciprocal(float x) {
    asm("rcp.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

constexpr float LOG2_E = 1.44269504f;

DEVICE float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Its error is absolute, about 1e-7, except near 0, where a series keeps it relative.
DEVICE float tanh_fast(float x) {
    return fabsf(x) < 0.04f ? fmaf(x * x, x * (-1.0f / 3), x) : 1 - 2 * reciprocal(exp2_fast(x * (2 * LOG2_E)) + 1);
}

template <int COUNT, class T> DEVICE void prefetch_to_l2(const T* from) {
    EACH(line, (COUNT * sizeof(T) + 127) / 128) asm volatile("prefetch.global.L2 [%0];" :: "l"(from + line * 128 / sizeof(T)));
}

// A barrier among some of a block's warps. Those that only arrive do not wait.
DEVICE void named_barrier(word name, word threads) { asm volatile("bar.sync %0, %1;" :: "r"(name), "r"(threads) : "memory"); }
DEVICE void named_barrier_arrive(word name, word threads) { asm volatile("bar.arrive %0, %1;" :: "r"(name), "r"(threads) : "memory"); }

// As __syncthreads_or, but warps may reach it in different branches.
DEVICE bool any_in_block(bool own) {
    word any;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; barrier.red.or.pred p, 0, p; selp.b32 %0, 1, 0, p; }" : "=r"(any) : "r"((word)own) : "memory");
    return any;
}

DEVICE float half_bits(word bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

DEVICE unsigned short to_half_bits(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE unsigned short to_bfloat_bits(float value) {
#if __CUDA_ARCH__ >= 800
    unsigned short bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const word bits = __float_as_uint(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
#endif
}

// The sum of four products of unsigned and signed bytes.
DEVICE int dot_bytes(word unsigned_bytes, word signed_bytes, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(unsigned_bytes), "r"(signed_bytes));
    return sum;
}

#if __CUDA_ARCH__ >= 800

DEVICE word shared_address(const void* pointer) { return (word)__cvta_generic_to_shared(pointer); }

// Start a copy of sixteen bytes, or of zeros, into shared memory.
DEVICE void cp_async_16(void* to, const void* from, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// The same for weights, whose next 256 bytes will soon be wanted too.
DEVICE void cp_async_streamed(void* to, const void* from, bool present) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// The same for four or sixteen bytes, without zero fill. A cache hint here makes NVRTC 13 emit an illegal
// instruction.
template <int BYTES> DEVICE void cp_async(void* to, const void* from) {
    if constexpr (BYTES == 16) cp_async_16(to, from, true);
    else asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(shared_address(to)), "l"(from) : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// Four 8x8 matrices of 16-bit values. Each lane names one of their rows.
DEVICE void ldmatrix(word* to, const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row)) : "memory");
}

DEVICE void ldmatrix_trans(word* to, const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row)) : "memory");
}

DEVICE word half_pair(float low, float high) {
    word pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE word bfloat_pair(float low, float high) {
    word pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <bool BFLOAT> DEVICE word fma_pairs(word a, word b, word c) {
    if constexpr (BFLOAT) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
    else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
    return a;
}

#define MMA(type) \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// Add a 16x16 by 16x8 product. A lane holds two columns in each of two rows, eight apart.
template <bool BFLOAT>
DEVICE void mma_sync(float* upper, float* lower, const word* a, const word* b) {
    if constexpr (BFLOAT) MMA("bf16"); else MMA("f16");
}

// An mbarrier, whose phase ends after so many arrivals and the bytes that they announced.
DEVICE void prepare_barrier(word barrier, word arrivals = 1) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void invalidate_barrier(word barrier) { asm volatile("mbarrier.inval.shared.b64 [%0];" :: "r"(barrier) : "memory"); }
DEVICE void barrier_arrive(word barrier) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(barrier) : "memory"); }

// Arrives when this thread's copies so far have landed.
DEVICE void cp_async_arrive(word barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(barrier) : "memory");
}

// TMA, which needs compute capability 9.0. An arrival announces the bytes of its copies.
DEVICE void expect_bytes(word barrier, word nbytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(barrier), "r"(nbytes) : "memory");
}

DEVICE void bulk_copy(void* to, const void* from, word nbytes, word barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(shared_address(to)), "l"(from), "r"(nbytes), "r"(barrier) : "memory");
}

DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#define PHASE_ENDED(wait) \
    asm volatile("{ .reg .pred p; mbarrier." wait ".parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }" \
                 : "=r"(ended) : "r"(barrier), "r"(parity) : "memory")

// SUSPEND lets the thread sleep while it waits, and needs compute capability 9.0.
template <bool SUSPEND> DEVICE bool phase_ended(word barrier, word parity) {
    word ended;
    if constexpr (SUSPEND) PHASE_ENDED("try_wait"); else PHASE_ENDED("test_wait");
    return ended;
}

// A flag that a block's first thread sets once. The others can test it without waiting.
struct Signal {
    static DEVICE word address() {
        __shared__ int64 barrier;
        return shared_address(&barrier);
    }

    static DEVICE void prepare() {
        if (threadIdx.x == 0) prepare_barrier(address());
        __syncthreads();
    }

    static DEVICE void give() {
        if (threadIdx.x == 0) barrier_arrive(address());
    }

    static DEVICE bool given() { return phase_ended<false>(address(), 0); }
};

#else  // Older GPUs have no cp.async, but templates still name these.

template <int BYTES> DEVICE void cp_async(void* to, const void* from) { __trap(); }
DEVICE void cp_async_commit() {}
template <int PENDING> DEVICE void cp_async_wait() {}

struct Signal {
    static DEVICE void prepare() {}
    static DEVICE void give() {}
    static DEVICE bool given() { return true; }
};

#endif
