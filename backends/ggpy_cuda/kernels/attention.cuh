// What the attention kernels share. Several blocks may each take a split of the keys, and leave
// their softmax unfinished in scratch memory for attention_join.cu.

// The keys of one split, of those that are seen. It starts at a multiple of TILE.
template <int TILE> struct KeyRange {
    index first, end;

    DEVICE KeyRange(index seen, int split, int splits) {
        const index each = ((seen + TILE - 1) / TILE + splits - 1) / splits * TILE;
        first = min(split * each, seen), end = min(first + each, seen);
    }
};

template <int VALUE_SIZE> struct Unfinished {
    float top, total, sums[VALUE_SIZE];

    static DEVICE Unfinished* of(void* scratch, index row, int splits) { return (Unfinished*)scratch + row * splits; }
};

// A mask of -inf hides a score, whatever that is.
DEVICE float masked(float score, float mask) { return mask == -INFINITY_F32 ? mask : score + mask; }

// What to subtract from scores before `exp`, given the largest.
DEVICE float shift_of(float top) { return top == -INFINITY_F32 ? 0.0f : top; }
