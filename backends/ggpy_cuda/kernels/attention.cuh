// What the attention kernels share. With split-KV, each block takes a range of the keys, and leaves a partial
// softmax in scratch memory for attention_join.cu.

// One split's range of the visible keys. It starts at a multiple of TILE.
template <int TILE, class Key = index> struct KeyRange {
    Key first, end;

    DEVICE KeyRange(Key seen, int split, int splits) {
        const Key each = ((seen + TILE - 1) / TILE + splits - 1) / splits * TILE;
        first = min(split * each, seen), end = min(first + each, seen);
    }
};

template <int VALUE_SIZE> struct PartialSoftmax {
    float top, total, sums[VALUE_SIZE];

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
