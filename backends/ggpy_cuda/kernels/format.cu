struct $name {
    static constexpr int ZERO = $zero, GROUPS = $groups, RAW_WORDS = $raw_words;
    static constexpr bool ONE_SCALE = $one_scale, BIASED = $biased;

    static DEVICE void fetch(word* raw, Blocks<$name> buffer, index block, word group) {
        $reads
    }

    static DEVICE Group decode(const word* raw, word group) {
        return {{$words}, {$scales}, {$biases}};
    }
};
