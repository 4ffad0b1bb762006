// Attention in f32, for one head of one token and one split of its keys. Each warp takes 32 keys at a time,
// one for each lane, with an online softmax. The warps' results are combined at the end.
constexpr int SIZE = $size, VALUE_SIZE = $value_size, VEC = $vec, WARPS = THREADS / 32;
constexpr int OWN = ceil_div(VALUE_SIZE, 32);
constexpr int PAGE = $page_size, WINDOW = $window;
const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
const index head = blockIdx.x % heads, token = blockIdx.x / heads % tokens;
float* const query = (float*)shared;
float* const of_warp = query + SIZE;  // its largest score, its total, and then its values
pdl_wait();

const index sequence = $ragged ? sequence_at(token, sequences, [&](index sequence) { return $offset; }) : blockIdx.x / heads / tokens;
const index slot = clamped<index>($slot, pool - 1), kv_head = head / group;
const index all_seen = clamped(min((index)$length, (index)$position + 1), keys);
const KeyRange<THREADS> range(WINDOW ? max(all_seen - WINDOW, (index)0) : 0, all_seen, blockIdx.y, splits);
const index seen = range.end;
const Cache<$k_type> key_cache{k, k_stride0, k_stride1, k_stride2};
const Cache<$v_type> value_cache{v, v_stride0, v_stride1, v_stride2};
const Cache<f16> key_scales{$k_scales}, value_scales{$v_scales};
const auto row_of = [](index key) -> index { return PAGE ? (word)key % max(PAGE, 1) : key; };
for (int i = threadIdx.x; i < SIZE; i += THREADS) {
    query[i] = widen(q[sequence * q_stride0 + head * q_stride1 + token * q_stride2 + i]) * $scale;
}
__syncthreads();

float top = -INFINITY_F32, total = 0, sums[OWN] = {};
for (index first = range.first + warp * 32; first < seen; first += THREADS) {
    const index key = min(first + lane, seen - 1);
    const index column = (word)key / max(PAGE, 1);
    const int entry = PAGE ? clamped<index>($page, pool - 1) : slot;
    const float mask = $mask;
    float score = 0;
#pragma unroll 8
    for (int at = 0; at < SIZE; at += VEC) {
        float x[VEC];
        read_row<VEC, $key_block>(x, key_cache.row(entry, kv_head, row_of(key)), key_scales.row(entry, kv_head, row_of(key)), at);
        EACH(i, VEC) score = fmaf(x[i], query[at + i], score);
    }
    score = first + lane < seen ? masked($has_cap ? $cap * tanhf(score / $cap) : score, mask) : -INFINITY_F32;
    const word hidden = $has_mask ? __ballot_sync(~0u, mask == -INFINITY_F32) : 0;
    const float new_top = fmaxf(top, reduce<Largest, 32>(score));
    const float shift = shift_of(new_top);
    const float weight = expf(score - shift), decay = expf(top - shift);
    top = new_top;
    total = total * decay + reduce<Sum, 32>(weight);
    EACH(i, OWN) sums[i] *= decay;
    const int count = min(seen - first, (index)32);
#pragma unroll 8
    for (int other = 0; other < count; ++other) {
        const float share = __shfl_sync(~0u, weight, other);
        const index its_entry = PAGE ? __shfl_sync(~0u, entry, other) : slot, row = row_of(first + other);
        const auto* const values = value_cache.row(its_entry, kv_head, row);
        EACH(i, OWN) {
            float value;
            read_row<1, $value_block>(&value, values, value_scales.row(its_entry, kv_head, row), min(i * 32 + lane, VALUE_SIZE - 1));
            if (!(hidden >> other & 1)) sums[i] = fmaf(share, value, sums[i]);
        }
    }
}

constexpr int PITCH = 2 + OWN * 32;
of_warp[warp * PITCH] = top;
of_warp[warp * PITCH + 1] = total;
EACH(i, OWN) of_warp[warp * PITCH + 2 + i * 32 + lane] = sums[i];
__syncthreads();
EACH(w, WARPS) top = fmaxf(top, of_warp[w * PITCH]);
for (int i = threadIdx.x; i < VALUE_SIZE; i += THREADS) {
    float sum = 0, weights = 0;
    EACH(w, WARPS) {
        const float decay = expf(of_warp[w * PITCH] - shift_of(top));
        weights += of_warp[w * PITCH + 1] * decay;
        sum += of_warp[w * PITCH + 2 + i] * decay;
    }
    float own_top = top;
    if ($has_sinks && blockIdx.y == 0) sum *= add_sink(own_top, weights, $sink);
    if (splits == 1) {
        out[(index)blockIdx.x * VALUE_SIZE + i] = weights == 0 ? 0.0f : sum / weights;
    } else {
        auto& partial_softmax = PartialSoftmax<VALUE_SIZE>::of(scratch, blockIdx.x, splits)[blockIdx.y];
        partial_softmax.sums[i] = sum;
        if (i < 4) partial_softmax.copies[i] = {own_top, weights};
    }
}
