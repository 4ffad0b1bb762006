// Flash attention on tensor cores, over an f16 cache. A block takes 64 queries that share their keys, 16 for
// each warp, and reads its split of the keys a tile at a time with an online softmax. Values too wide for
// registers are divided among blocks. Queries are ordered by token, then by head of the GQA group.
constexpr int SIZE = $size, VALUE_SIZE = $value_size, VALUES = $values, KEYS = $keys, ROWS = 64;
constexpr int KEY_PITCH = SIZE + 8, VALUE_PITCH = VALUES + 8, STAGE = KEYS * (KEY_PITCH + VALUE_PITCH);
const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, queries = tokens * group;
const int row_tiles = ceil_div(queries, ROWS), kv_heads = (int)heads / (int)group;
const int first_row = (row_tiles - 1 - blockIdx.x % row_tiles) * ROWS + warp * 16;  // the longest start first
const int kv_head = blockIdx.x / row_tiles % kv_heads, sequence = blockIdx.x / row_tiles / kv_heads;
const int split = blockIdx.y % (int)splits, first_value = blockIdx.y / (int)splits * VALUES;
const auto token_of = [&](int r) { return min(first_row + r, queries - 1) / (int)group; };
const auto head_of = [&](int r) { return kv_head * (int)group + min(first_row + r, queries - 1) % (int)group; };
f16* const own_queries = (f16*)shared + warp * 16 * KEY_PITCH;
f16* const stages = (f16*)shared + ROWS * KEY_PITCH;
__shared__ int seen_by_warp[THREADS / 32];
if (!$settled) pdl_wait();

const index slot = min(max((index)$slot, (index)0), slots - 1);
int seen[2];
EACH(half, 2) {
    const int token = token_of(lane / 4 + 8 * half);
    seen[half] = max(min(min((index)$length, (index)$position + 1), keys), (index)0);
}
seen_by_warp[warp] = __reduce_max_sync(~0u, max(seen[0], seen[1]));
__syncthreads();
int most = 0;
EACH(w, THREADS / 32) most = max(most, seen_by_warp[w]);
const KeyRange<KEYS> range(most, split, splits);

// Keys past the range become zeros: they may hold anything, and a weight of 0 would not hide a NaN.
const auto start_tile = [&](int first, f16* to) {
    const f16* const own_keys = k + slot * k_stride0 + kv_head * k_stride1;
    const f16* const own_values = v + slot * v_stride0 + kv_head * v_stride1 + first_value;
    for (int at = threadIdx.x * 8; at < KEYS * SIZE; at += THREADS * 8) {
        const bool present = first + at / SIZE < range.end;
        cp_async_16(to + at / SIZE * KEY_PITCH + at % SIZE, own_keys + (first + present * (at / SIZE)) * k_stride2 + at % SIZE, present);
    }
    to += KEYS * KEY_PITCH;
    for (int at = threadIdx.x * 8; at < KEYS * VALUES; at += THREADS * 8) {
        const bool present = first + at / VALUES < range.end;
        cp_async_16(to + at / VALUES * VALUE_PITCH + at % VALUES, own_values + (first + present * (at / VALUES)) * v_stride2 + at % VALUES, present);
    }
    cp_async_commit();
};
pdl_wait();
if (range.first < range.end) start_tile(range.first, stages);

float scales[2] = {};
for (int base = 0; base < min(16, queries - first_row) && range.first < range.end; base += 4) {
    float x[4][ceil_div(SIZE, 32)];
    EACH(r, 4) EACH(i, ceil_div(SIZE, 32)) {
        x[r][i] = widen(q[sequence * q_stride0 + head_of(base + r) * q_stride1 + token_of(base + r) * q_stride2 + min(32 * i + lane, SIZE - 1)]);
    }
    EACH(r, 4) {
        float largest = 0;
        EACH(i, ceil_div(SIZE, 32)) largest = fmaxf(largest, fabsf(x[r][i]));
        const float scale = f16_scale(reduce<Largest, 32>(largest));
        EACH(i, ceil_div(SIZE, 32)) if (32 * i + lane < SIZE) assign(own_queries[(base + r) * KEY_PITCH + 32 * i + lane], x[r][i] * scale);
        EACH(half, 2) if (base + r == lane / 4 + 8 * half) scales[half] = $scale / scale;
    }
}

// A weight of 0 would not hide a value that is not finite. So such a value becomes 0, and its key
// NaN, which reaches only the queries that see it.
const auto move_nan_to_keys = [&](f16* tile) {
#pragma unroll 1
    for (int at = threadIdx.x; at < KEYS * VALUES; at += THREADS) {
        f16& value = tile[KEYS * KEY_PITCH + at / VALUES * VALUE_PITCH + at % VALUES];
        if ((value.bits & 0x7c00) == 0x7c00) value.bits = 0, atomicOr((word*)(tile + at / VALUES * KEY_PITCH), 0x7fff);
    }
    __syncthreads();
};

float top[2], total[2], sums[2][VALUES / 4];
const auto attend = [&](bool may_hold_nan) {
    EACH(half, 2) {
        top[half] = -INFINITY_F32, total[half] = 0;
        EACH(i, VALUES / 4) sums[half][i] = 0;
    }
    for (int first = range.first, stage = 0; first < range.end; first += KEYS, stage ^= 1) {
        cp_async_wait<0>();
        __syncthreads();
        if (first + KEYS < range.end) start_tile(first + KEYS, stages + (stage ^ 1) * STAGE);
        if (may_hold_nan) move_nan_to_keys(stages + stage * STAGE);
        if (first_row >= queries) continue;
        const f16 *const tile_keys = stages + stage * STAGE, *const tile_values = tile_keys + KEYS * KEY_PITCH;
        float scores[2][KEYS / 4] = {};
        word left[4], right[4];
        EACH(k_tile, SIZE / 16) {
            ldmatrix(left, own_queries + lane % 16 * KEY_PITCH + 16 * k_tile + lane / 16 * 8);
            EACH(n, KEYS / 16) {
                ldmatrix(right, tile_keys + (16 * n + lane / 16 * 8 + lane % 8) * KEY_PITCH + 16 * k_tile + lane / 8 % 2 * 8);
                EACH(j, 2) mma_sync<false>(scores[0] + 4 * n + 2 * j, scores[1] + 4 * n + 2 * j, left, right + 2 * j);
            }
        }
        EACH(half, 2) {
            const int token = token_of(lane / 4 + 8 * half), head = head_of(lane / 4 + 8 * half);
            float* const own = scores[half];
            float new_top = top[half];
            EACH(i, KEYS / 4) {
                const int key = first + i / 2 * 8 + lane % 4 * 2 + i % 2;
                own[i] = key < seen[half] ? masked(own[i] * scales[half], $mask) : -INFINITY_F32;
                new_top = fmaxf(new_top, own[i]);
            }
            new_top = reduce<Largest, 4>(new_top);
            const float shift = shift_of(new_top), decay = __expf(top[half] - shift);
            top[half] = new_top, total[half] *= decay;
            EACH(i, KEYS / 4) total[half] += own[i] = __expf(own[i] - shift);
            EACH(i, VALUES / 4) sums[half][i] *= decay;
        }
        EACH(k_tile, KEYS / 16) {
            EACH(i, 4) left[i] = half_pair(scores[i % 2][4 * k_tile + i / 2 * 2], scores[i % 2][4 * k_tile + i / 2 * 2 + 1]);
            EACH(n, VALUES / 16) {
                ldmatrix_trans(right, tile_values + (16 * k_tile + lane % 16) * VALUE_PITCH + 16 * n + lane / 16 * 8);
                EACH(j, 2) mma_sync<false>(sums[0] + 4 * n + 2 * j, sums[1] + 4 * n + 2 * j, left, right + 2 * j);
            }
        }
    }
};
// Any such value shows in its column of every query's sums. Only then is the work done again.
attend(false);
float marks = 0;
EACH(i, VALUES / 4) marks = fmaf(sums[0][i], 0.0f, marks);
if (__syncthreads_or(marks != 0 && first_row + lane / 4 < queries)) {
    start_tile(range.first, stages);
    attend(true);
}

EACH(half, 2) {
    const int r = lane / 4 + 8 * half;
    const float weights = reduce<Sum, 4>(total[half]);
    if (first_row + r >= queries) continue;
    const index row = (sequence * tokens + token_of(r)) * heads + head_of(r);
    float* to = out + row * VALUE_SIZE;
    if (splits == 1) {
        const float share = 1.0f / weights;
        EACH(i, VALUES / 4) sums[half][i] = weights == 0 ? 0.0f : sums[half][i] * share;
    } else {
        auto& partial_softmax = PartialSoftmax<VALUE_SIZE>::of(scratch, row, splits)[split];
        if (lane % 4 == 0 && first_value == 0) partial_softmax.top = top[half], partial_softmax.total = weights;
        if (range.first == range.end) continue;
        to = partial_softmax.sums;
    }
    EACH(i, VALUES / 8) write_vector<2>(to + first_value + 8 * i + lane % 4 * 2, sums[half] + 2 * i);
}
