// What the attention kernels share. With split-KV, each block takes a range of the keys, and leaves a partial
// softmax in scratch memory for attention_join.cu.

// One split's range of the keys from `start` to `seen`. It has whole tiles, and `fewest` keys or more.
template <int TILE, class Key = index> struct KeyRange {
    Key first, end;

    DEVICE KeyRange(Key start, Key seen, int split, int splits, Key fewest = 0) {
        const Key each = max(((seen - start + TILE - 1) / TILE + splits - 1) / splits * TILE, fewest);
        first = min(start + split * each, seen), end = min(first + each, seen);
    }
};

template <class T> DEVICE T clamped(T x, T high) { return min(max(x, (T)0), high); }

// The sequences that a launch takes. `Part` in attention.py explains them.
enum Takes { ALL, SHORT, LONG };

// The last sequence that starts at or before a place.
template <class Start> DEVICE int sequence_at(index place, int sequences, Start start_of) {
    int low = 0;
    for (int high = sequences; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (start_of(middle) <= place) low = middle; else high = middle;
    }
    return low;
}

// Keys, values or their scales. An entry is a page, or a sequence's slot.
template <class T> struct Cache {
    const T* start;
    int64 entry_stride, head_stride, row_stride;

    DEVICE const T* row(index entry, index head, index row) const { return start + entry * entry_stride + head * head_stride + row * row_stride; }
};

// VEC values of a row, from a multiple of VEC. In Q8, BLOCK values share a scale.
template <int VEC, int BLOCK, class T> DEVICE void read_row(float* x, const T* row, const f16* scales, int at) {
    if constexpr (BLOCK == 0) {
        read_vector<VEC>(x, row + at);
    } else {
        const auto quants = *(const Pack<signed char, VEC>*)((const signed char*)row + at);
        const float scale = widen(scales[at / BLOCK]);
        EACH(i, VEC) x[i] = quants.at[i] * scale;
    }
}

// Four lanes each write a copy of the top and the total, as reading a sector that was written in part waits for memory.
template <int VALUE_SIZE> struct alignas(32) PartialSoftmax {
    struct alignas(8) { float top, total; } copies[4];
    float sums[VALUE_SIZE];

    static DEVICE PartialSoftmax* of(void* scratch, index row, int splits) { return (PartialSoftmax*)scratch + row * splits; }
};

// A mask of -inf hides a score, whatever that is.
DEVICE float masked(float score, float mask) { return mask == -INFINITY_F32 ? mask : score + mask; }

// What to subtract from scores before `exp`, given the largest.
DEVICE float shift_of(float top) { return top == -INFINITY_F32 ? 0.0f : top; }

// A sink is one more score, without a value. Returns the factor that the sums then need.
DEVICE float add_sink(float& top, float& total, float sink) {
    const float new_top = fmaxf(top, sink), shift = shift_of(new_top), decay = expf(top - shift);
    top = new_top, total = total * decay + expf(sink - shift);
    return decay;
}
