// Products of 16x16 blocks within one warp. A result has the layout of a left operand, so a chain
// of products stays in registers.
//
// On tensor cores each value is split into two bf16, and three of the four products are added.
// That keeps 16 bits and the whole range of f32. Otherwise the products are f32.

constexpr int SIDE = 16, BLOCK = SIDE * SIDE;

// A lane holds four neighbours in each of two rows, eight apart.
struct Block {
    float at[2][4];

    static DEVICE int row(int half) { return threadIdx.x % 32 / 4 + 8 * half; }
    static DEVICE int column() { return threadIdx.x % 4 * 4; }

    DEVICE void add(const float* from) {
        EACH(half, 2) {
            float vec[4];
            read_vector<4>(vec, from + row(half) * SIDE + column());
            EACH(i, 4) at[half][i] += vec[i];
        }
    }

    DEVICE bool finite() const {
        float marks[2] = {};
        EACH(half, 2) EACH(i, 4) marks[half] = fmaf(at[half][i], 0.0f, marks[half]);
        return marks[0] == marks[1];
    }

    DEVICE void store(float* to) const { EACH(half, 2) write_vector<4>(to + row(half) * SIDE + column(), at[half]); }
};

// A left operand. `multiply` adds `left @ right.T`, for a block whose rows `store_vector` wrote.
template <bool TENSOR_CORES> struct Left;

template <> struct Left<false> {
    float vecs[2][4][4];  // each lane starts from its own, so that they read from different banks

    static DEVICE void store_vector(float* to, const float* vec) { write_vector<4>(to, vec); }

    DEVICE Left(const Block& block) {
        EACH(half, 2) EACH(vec, 4) EACH(i, 4) {
            vecs[half][vec][i] = vec ? __shfl_xor_sync(~0u, block.at[half][i], vec) : block.at[half][i];
        }
    }

    DEVICE void multiply(Block& sums, const float* right) const {
        EACH(vec, 4) EACH(n, 4) {
            float factors[4];
            read_vector<4>(factors, right + (Block::column() + n) * SIDE + (Block::column() ^ 4 * vec));
            EACH(half, 2) EACH(i, 4) sums.at[half][n] = fmaf(vecs[half][vec][i], factors[i], sums.at[half][n]);
        }
    }
};

#if __CUDA_ARCH__ >= 800

template <> struct Left<true> {
    word lead[4], rest[4];

    // The leading part is cut and not rounded, so the largest values stay finite.
    static DEVICE void split(word& lead, word& rest, const float* pair) {
        const word low = __float_as_uint(pair[0]), high = __float_as_uint(pair[1]);
        lead = __byte_perm(low, high, 0x7632);
        rest = bfloat_pair(pair[0] - float_bits(low & 0xffff0000), pair[1] - float_bits(high & 0xffff0000));
    }

    static DEVICE void store_vector(float* to, const float* vec) {
        Pack<word, 4> parts;
        EACH(pair, 2) split(parts.at[pair], parts.at[2 + pair], vec + 2 * pair);
        *(Pack<word, 4>*)to = parts;
    }

    DEVICE Left(const Block& block) { EACH(i, 4) split(lead[i], rest[i], block.at[i % 2] + i / 2 * 2); }

    DEVICE void multiply(Block& sums, const float* right) const {
        const int group = Block::row(0);
        EACH(pair, 2) {
            const int row = group / 2 * 4 + 2 * pair + group % 2;  // which makes a lane's results neighbours
            const Pack<word, 4> parts = *(const Pack<word, 4>*)(right + row * SIDE + Block::column());
            float *upper = sums.at[0] + 2 * pair, *lower = sums.at[1] + 2 * pair;
            mma_sync<true>(upper, lower, rest, parts.at);
            mma_sync<true>(upper, lower, lead, parts.at + 2);
            mma_sync<true>(upper, lower, lead, parts.at);
        }
    }
};

#endif
