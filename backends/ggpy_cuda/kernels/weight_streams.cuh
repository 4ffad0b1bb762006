// A warp's 16 rows of weights, on their way to the tensor cores. `copy` starts to bring one K iteration of them
// to a stage of shared memory, and `fragments` makes A operands from there, for two MMAs at a time. Two such
// batches meet one slice of the activations. A stage has STAGE_BYTES for each of the warps that are its SHARERS.

// Rows past the matrix's WIDTH repeat earlier ones, and nobody reads their results.
template <int WIDTH> struct WarpRows {
    index first;

    DEVICE WarpRows(index column) : first(min(column, index(WIDTH - (WIDTH % 16 ? 1 : 16)))) {}
    DEVICE int operator[](int row) const { return WIDTH % 16 ? min((index)row, WIDTH - 1 - first) : row; }
};

// A stage has a swizzled line of 128 bytes for each row. bf16 is too coarse alone, so bf16 weights take a second
// pass for what rounding the activations lost, and f32 weights a third for their own rests.
template <class T, int PASSES_, bool ALIGNED, int WIDTH, int K, int64 STRIDE> struct FloatStream {
    static constexpr int PASSES = PASSES_, K_TILE = 128 / sizeof(T), K_ITERATIONS = ceil_div(K, K_TILE), CHUNK = K_TILE / 8;
    static constexpr int BATCHES = PASSES == 2 ? 4 : 2, LAST_READ = BATCHES - 1, STAGE_BYTES = 16 * 128, SHARERS = 1;
    static constexpr bool BFLOAT = PASSES > 1;

    const WarpRows<WIDTH> rows;
    const T* const weights;

    DEVICE FloatStream(const T* buffer, index offset, index column) : rows(column), weights(buffer + offset + rows.first * STRIDE) {}

    static DEVICE unsigned char* chunk(unsigned char* stage, int row, int number) { return stage + row * 128 + (number ^ row % 8) * 16; }

    DEVICE void copy(unsigned char* stage, int iteration) const {
        const int number = threadIdx.x % 8, k = iteration * K_TILE + number * CHUNK;
        EACH(i, 4) {
            const int row = 4 * i + threadIdx.x % 32 / 8;
            const T* const from = WIDTH % 16 ? weights + rows[row] * STRIDE : opaque(weights + row % 4 * STRIDE) + 4 * i * STRIDE;
            if constexpr (ALIGNED) {
                const bool present = K % K_TILE == 0 || k < K;
                cp_async_streamed(chunk(stage, row, number), from + (present ? k : 0), present);
            } else {
                Pack<T, CHUNK> values;
                EACH(e, CHUNK) values.at[e] = k + e < K ? from[k + e] : T{};
                *(Pack<T, CHUNK>*)chunk(stage, row, number) = values;
            }
        }
    }

    DEVICE void fragments(word (&a)[2][4], unsigned char* stage, int, int batch) const {
        const int lane = threadIdx.x % 32;
        if constexpr (PASSES == 1) {
            EACH(i, 2) ldmatrix(a[i], chunk(stage, lane % 16, 4 * batch + 2 * i + lane / 16));
        } else if constexpr (PASSES == 2) {
            ldmatrix(a[0], chunk(stage, lane % 16, 2 * batch + lane / 16));
        } else {
            EACH(i, 4) {
                float pair[2];
                read_vector<2>(pair, (const float*)chunk(stage, lane / 4 + i % 2 * 8, 4 * batch + i / 2 * 2 + lane % 4 / 2) + lane % 2 * 2);
                a[0][i] = bfloat_pair(bf16_lead(pair[0]), bf16_lead(pair[1]));
                a[1][i] = bfloat_pair(bf16_rest(pair[0]), bf16_rest(pair[1]));
            }
        }
    }
};

// The same for weights in panels of 32 columns. Two warps share a stage, with a swizzled line of 64 bytes for each
// place along K. Each copies half of the lines whole, and ldmatrix transposes its own half of every line.
template <class T, class Weights, int PASSES_, int WIDTH, int K> struct PanelStream {
    static_assert(Weights::PANEL == 32);
    static constexpr int PASSES = PASSES_, K_ITERATIONS = ceil_div(K, 64), SHARERS = 2;
    static constexpr int BATCHES = 2 * PASSES, LAST_READ = BATCHES - 1, STAGE_BYTES = 64 * 32;
    static constexpr bool BFLOAT = PASSES > 1;

    const T* const weights;

    DEVICE PanelStream(const T* buffer, index, index column)
        : weights(buffer + Weights::offset(min(column, (index)WIDTH - 32) / 32 * 32) + threadIdx.x % 4 * 8) {}

    static DEVICE unsigned char* chunk(unsigned char* stage, word k, word number) { return stage + k * 64 + (number ^ k / 2 % 4) * 16; }

    DEVICE void copy(unsigned char* stage, int iteration) const {
        const int own = threadIdx.x % 64 / 4;
        EACH(i, 4) {
            const int k = iteration * 64 + 16 * i + own;
            const bool present = K % 64 == 0 || k < K;
            cp_async_streamed(chunk(stage, own, threadIdx.x % 4) + i * 1024, weights + (present ? k : 0) * 32, present);
        }
    }

    DEVICE void fragments(word (&a)[2][4], unsigned char* stage, int, int batch) const {
        constexpr int STEPS = 2 / PASSES;
        const word lane = threadIdx.x % 32, number = threadIdx.x / 32 % 2 * 2 + lane / 8 % 2;
        EACH(i, STEPS) ldmatrix_trans(a[i], chunk(stage, lane / 16 * 8 + lane % 8, number) + (STEPS * batch + i) * 1024);
    }
};

// One of a format's arrays in a stage, from byte OFFSET: the BYTES that each block has there, for 256 values of
// each row. An array that is stored in two halves has two SIDES.
template <int GROUPS, int START, int BYTES, int SIDES, int OFFSET> struct StagedArray {
    static constexpr int BLOCKS = 8 / GROUPS, OWN = BYTES / SIDES, UNIT = OWN % 16 ? 4 : 16;
    // Blocks of less than a word may begin anywhere within the first one.
    static constexpr int UNITS = OWN < 4 ? OWN * BLOCKS / 4 + 1 : OWN * BLOCKS / UNIT, PITCH = UNITS * UNIT;

    // Two rows are read at a time, and the swizzle keeps them in different banks.
    static DEVICE unsigned char* place(unsigned char* stage, int side, int row, word byte) {
        return stage + OFFSET + (side * 16 + row) * PITCH + (PITCH == 128 ? byte ^ row % 2 * 16 : byte);
    }

    template <class Stream> static DEVICE void copy(const Stream& stream, unsigned char* stage, int iteration) {
        constexpr bool EVEN = 32 % UNITS == 0 && Stream::WIDTH % 16 == 0 && OWN >= 4;  // so a lane's copies lie a fixed way apart
        EACH(i, ceil_div(16 * UNITS, 32)) {
            const word unit = threadIdx.x % 32 + (EVEN ? 0 : 32 * i), byte = unit % UNITS * UNIT;
            const int below = EVEN ? 32 / UNITS * i : 0, row = unit / UNITS + below;
            const int64 start = stream.row_block(unit / UNITS) * OWN;
            const word skipped = OWN < 4 ? (start + iteration * BLOCKS * OWN) % 4u : 0;
            const int blocks = Stream::WHOLE ? BLOCKS : min(Stream::ROW_BLOCKS - iteration * BLOCKS, BLOCKS);
            if ((UNITS % 2 && row >= 16) || byte >= blocks * OWN + skipped) continue;
            EACH(side, SIDES) {
                const unsigned char* const own = stream.buffer.arrays + (START + side * OWN) * stream.buffer.capacity + start + byte;
                const unsigned char* const from = opaque(own) + (iteration * BLOCKS * OWN - (int)skipped) + below * Stream::STRIDE_BLOCKS * OWN;
                cp_async<UNIT>(place(stage, side, row, byte), from);
            }
        }
    }

    // As `Blocks::move`, for one of the eight groups that a row has in the stage.
    template <int COUNT, class Stream>
    static DEVICE void read(word* raw, const Stream& stream, unsigned char* stage, int iteration, int row, word staged_group, word first) {
        const word byte = staged_group / GROUPS * OWN + first * 4 / SIDES;
        if constexpr (OWN < 4) {
            const unsigned char* const from = place(stage, 0, row, byte + word(stream.row_block(row) + iteration * BLOCKS) * OWN % 4);
            *raw = OWN == 1 ? *from : *(const unsigned short*)from;
        } else {
            EACH(i, ceil_div(COUNT, 4)) read_vector<least(COUNT, 4)>(raw + 4 * i, (const i32*)place(stage, i % SIDES, row, byte + i / SIDES * 16));
        }
    }
};

// Defined in staged_format.cu for each format that a kernel uses.
template <class Format> struct Staged;

// Quantised weights are decoded in registers. An MMA may take K in any order that both operands share, so of each
// 256 values, lane t of a quad decodes all of groups 2 t and 2 t + 1, and each scale is computed once. The
// activations are stored to match. With SPARE_REGISTERS, both groups are read at once, as they share words.
template <class Format, bool BFLOAT_, bool SPARE_REGISTERS, int WIDTH_, int K, int64 STRIDE> struct QuantStream {
    static constexpr int PASSES = 1, K_ITERATIONS = ceil_div(K, 256), BLOCK = 32 * Format::GROUPS, ROW_BLOCKS = K / BLOCK;
    static constexpr int BATCHES = 8, LAST_READ = SPARE_REGISTERS ? 0 : 4, STAGE_BYTES = Staged<Format>::BYTES;
    static constexpr int WIDTH = WIDTH_, SHARERS = 1;
    static constexpr int64 STRIDE_BLOCKS = STRIDE / BLOCK;
    static constexpr bool BFLOAT = BFLOAT_, WHOLE = K % 256 == 0;

    const WarpRows<WIDTH> rows;
    const Blocks<Format> buffer;
    const int64 first_block;
    word raw[2][2][Format::RAW_WORDS];  // by group, and by row: the lane's own, and the one eight below
    struct { Quad words[8]; word scales[2], biases[2]; } decoded[2];

    DEVICE QuantStream(Blocks<Format> buffer, index offset, index column)
        : rows(column), buffer(buffer), first_block(natural(offset) / BLOCK + rows.first * STRIDE_BLOCKS) {}

    DEVICE int64 row_block(int row) const { return first_block + rows[row] * STRIDE_BLOCKS; }
    DEVICE void copy(unsigned char* stage, int iteration) const { Staged<Format>::copy(*this, stage, iteration); }

    static DEVICE word staged_group(int which) { return threadIdx.x % 4 * 2 + which; }
    static DEVICE word twice(float x) { return BFLOAT ? bfloat_pair(x, x) : half_pair(x, x); }

    DEVICE void decode(int iteration, int which) {
        const bool present = WHOLE || iteration * 8 + staged_group(which) < K / 32;  // or else the stage holds anything
        EACH(r, 2) {
            const Group group = Format::decode(raw[which][r], staged_group(which) % Format::GROUPS);
            EACH(j, 8) decoded[r].words[j] = group.words[j];
            EACH(half, 2) {
                decoded[r].scales[half] = twice(present ? group.scales[half] : 0.0f);
                decoded[r].biases[half] = twice(present ? group.biases[half] : 0.0f);
            }
        }
    }

    // Two bytes become the low bits of 1024 in f16, or of 128 in bf16, which is quicker than a conversion.
    DEVICE word pair(int r, int j, int which) const {
        constexpr word BASE = BFLOAT ? 0x4300 : 0x6400, ONE = BFLOAT ? 0x3f80 : 0x3c00, NEGATIVE = 0x8000, BOTH = 0x10001;
        if constexpr (Format::FP8) {  // with four more bits of exponent, an E4M3 is a bf16 of 2^-120 its value
            static_assert(BFLOAT);
            const word tops = __byte_perm(decoded[r].words[j], 0, which ? 0x3424 : 0x1404);
            const word values = fma_pairs<true>(tops & NEGATIVE * BOTH | tops >> 4 & 0x07f0 * BOTH, 0x7b80 * BOTH, NEGATIVE * BOTH);
            return fma_pairs<true>(values, decoded[r].scales[j / 4], NEGATIVE * BOTH);
        }
        // The capacity is even. It keeps BASE in a register, or else the compiler would load each selector into one.
        const word bytes = decoded[r].words[j].widened(which, BASE + word(buffer.capacity) % 2);
        const word levels = fma_pairs<BFLOAT>(bytes, ONE * BOTH, (NEGATIVE + BASE + Format::ZERO) * BOTH);
        return fma_pairs<BFLOAT>(levels, decoded[r].scales[j / 4], Format::BIASED ? decoded[r].biases[j / 4] : NEGATIVE * BOTH);
    }

    DEVICE void fragments(word (&a)[2][4], unsigned char* stage, int iteration, int batch) {
        EACH(which, 2) if (batch == which * LAST_READ) {
            EACH(r, 2) Staged<Format>::read(raw[which][r], *this, stage, iteration, threadIdx.x % 32 / 4 + 8 * r, staged_group(which));
        }
        if (batch % 4 == 0) decode(iteration, batch / 4);
        EACH(i, 2) EACH(e, 4) a[i][e] = pair(e % 2, batch % 4 * 2 + i, e / 2);
    }
};
