// A quantised format: `move` reads a group's raw words, and `decode` unpacks them.
alignas(8) __device__ const word ${name}_codebook[] = {$codebook};
struct $name {
    static constexpr int ZERO = $zero, GROUPS = $groups, RAW_WORDS = $raw_words, BLOCK_WORDS = $block_words;
    static constexpr bool ONE_SCALE = $one_scale, BIASED = $biased, FP8 = $is_fp8;

    template <Move MOVE>
    static DEVICE void move(word* raw, word* slot, Blocks<$name> buffer, index block, Further further, word group) {
        $reads
    }

    // A barrier must follow.
    static DEVICE const word* share_codebook(word* to) {
        constexpr int WORDS = sizeof(${name}_codebook) / 4;
        EACH(i, ceil_div(WORDS, THREADS)) if (const int at = i * THREADS + threadIdx.x; at < WORDS) to[at] = ${name}_codebook[at];
        return to;
    }

    template <bool SHARED = false> static DEVICE Group decode(const word* raw, word group, const word* copy = nullptr) {
        const Codebook<SHARED> codebook{SHARED ? copy : ${name}_codebook};
        return {{$words}, {$scales}, {$biases}};
    }
};
