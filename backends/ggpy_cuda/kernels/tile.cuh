// One block's tile of a GEMM: ROWS x COLUMNS results, over all of K or one split of it.

// Rows that are multiplied by the same weights.
struct Rows {
    index first;
    int count;
    const int* order;  // null, unless the rows were sorted by their expert

    static DEVICE Rows in_place(index tile, int most, index period) {
        const word tiles = (period + most - 1) / most;
        const index start = tile % tiles * most;
        return {index(tile / tiles * period + start), (int)min(period - start, (index)most), nullptr};
    }

    // As sort_by_expert.cu left them.
    static DEVICE Rows sorted(index tile, const unsigned char* scratch, index rows) {
        const int* const order = (const int*)scratch + COUNTERS;
        return {order[2 * rows + 2 * tile], order[2 * rows + 2 * tile + 1], order};
    }

    DEVICE index operator[](int r) const {
        const index at = first + min(r, count - 1);
        return order ? order[at] : at;
    }
};

// The blocks of a part. Its last tiles have one for each split of K, and the others have one each. Adding up splits
// takes several trips to memory, which are slow while whole tiles still fill its queues.
struct Blocking {
    word tiles, most_split, splits;

    DEVICE word whole() const { return splits > 1 ? tiles - min(tiles, most_split) : tiles; }
    DEVICE word split_blocks() const { return (tiles - whole()) * splits; }
    DEVICE word blocks() const { return whole() + split_blocks(); }
    DEVICE word splits_of(word block) const { return block < whole() ? 1 : splits; }
    DEVICE word tile_of(word block) const { return block < whole() ? block : whole() + (block - whole()) / splits; }
};

// In the epilogue, LANES threads share a row.
template <int ROWS_, int COLUMNS_, int WIDTH_, int LANES_> struct Tile {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, WIDTH = WIDTH_, LANES = LANES_;
    static constexpr int FLOATS = ROWS * (COLUMNS + 4), PASS = THREADS / LANES;
    static constexpr int MOST_SHARES = 16, PATIENCE = 8000;  // in clock cycles

    Rows rows;
    index first_column;
    int split, splits;
    word slot;  // the block's place among those that split K

    // Where a row starts in a staging buffer. Padding each pair of rows avoids bank conflicts, and keeps sectors whole.
    static constexpr DEVICE int staged_row(word r) { return r * COLUMNS + r / 2 * 8; }

    DEVICE int first_of(int k_iterations, int part) const { return (word)k_iterations * part / (word)splits; }

    // The accumulators go to a staging buffer, so that the epilogue can read them along rows. It is in shared
    // memory, or in scratch memory with split-K.
    DEVICE float* staging_buffer(unsigned char* scratch, int block_floats) const {
        return splits == 1 ? (float*)shared : (float*)scratch + COUNTERS + slot * block_floats;
    }

    // The epilogue's passes over the rows are dealt to this many splits, a power of two.
    DEVICE int shares() const { return 1 << 31 - __clz(min(min(splits, MOST_SHARES), ceil_div(rows.count, PASS))); }
    DEVICE bool has_row(word own_shares, int r) const { return own_shares >> (r / PASS & shares() - 1) & 1; }

    // A bit for each share that this block must finish, once all splits have staged their sums.
    DEVICE word own_shares(unsigned char* scratch) const {
        __shared__ word found;
        __syncthreads();
        if (splits == 1) return 1;
        if (threadIdx.x == 0) found = join((word*)scratch + slot - split);
        __syncthreads();
        return found;
    }

    // The counter's low byte counts the splits that have arrived. The others may not even have started, so a block
    // waits for them only briefly. It then leaves its share to the last to arrive, by a bit above that byte.
    DEVICE word join(word* counter) const {
        const word before = arrive(counter, 1), own = shares() > 1 && split < shares() ? 1 << split : 0;
        if (before % 256 == splits - 1) return shares() > 1 ? own | before / 256 : 1;
        if (!own) return 0;
        for (const int64 end = clock64() + PATIENCE; clock64() < end;) {
            if (load_acquire(counter) % 256 == splits) return own;
        }
        return arrive(counter, own * 256) % 256 == splits ? own : 0;
    }

    // Adds up the splits of row `r` for the epilogue. The order is fixed, so results repeat.
    DEVICE void total(float* to, const float* staged, int block_floats, int r) const {
        constexpr int OWN = COLUMNS / LANES, TOGETHER = least(64 / OWN, 8);  // splits whose loads are in flight at once
        const float* from = staged - split * block_floats + staged_row(r) + threadIdx.x % LANES * 4;
        if (splits == 1) {
            EACH(c, OWN / 4) read_vector<4>(to + 4 * c, from + 4 * LANES * c);
            return;
        }
        EACH(i, OWN) to[i] = 0;
#pragma unroll 1
        for (int first = 0; first < splits; first += TOGETHER) {
            float parts[TOGETHER][OWN] = {};
            EACH(part, TOGETHER) if (first + part < splits) {
                EACH(c, OWN / 4) read_vector<4>(parts[part] + 4 * c, from + (first + part) * block_floats + 4 * LANES * c);
            }
            EACH(part, TOGETHER) EACH(i, OWN) to[i] += parts[part][i];
        }
    }
};
