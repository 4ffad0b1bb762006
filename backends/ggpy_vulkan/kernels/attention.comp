// Attention for ROWS queries that share a KV head, KEYS keys at a time, with an online softmax. A thread
// group of LANES threads has OWN_ROWS queries. A thread scores OWN_KEYS keys, and sums a quad of each slice
// of the values. Up to `splits` blocks take turns at the tiles of keys.
thread_group = thread / LANES;
lane = thread % LANES;
const int own_split = block % int(splits), tile = block / int(splits);
const index queries = tokens * group, row_tiles = CEIL_DIV(queries, ROWS), key_heads = heads / group;
const index key_head = tile % key_heads, sequence = tile / key_heads / row_tiles;
// The last tokens see the most keys, so they start first.
const index first_row = (row_tiles - 1 - tile / key_heads % row_tiles) * ROWS + thread_group;
#define QUERY \
    const index row = min(first_row + r * THREAD_GROUPS, queries - 1), token = row / group, head = key_head * group + row % group;

const index slot = clamp(index($slot), index(0), slots - 1);
const index own_keys = slot * k_stride0 + key_head * k_stride1, own_values = slot * v_stride0 + key_head * v_stride1;
index own_queries[OWN_ROWS];
int seen[OWN_ROWS], max_seen = 0;
EACH_ROW {
    QUERY
    own_queries[r] = sequence * q_stride0 + head * q_stride1 + token * q_stride2;
    seen[r] = int(max(min(min(index($length), index($position) + 1), keys), index(0)));
    max_seen = max(max_seen, seen[r]);
}
// From one place in shared memory, so that the compiler sees that all threads loop together.
if (thread == 0) quads[0].x = 0;
barrier();
if (lane == 0) atomicMax(quads[0].x, uint(max_seen));
barrier();
const int reach = int(quads[0].x);
const int active_splits = clamp(CEIL_DIV(reach, KEYS), 1, int(splits));
if (own_split >= active_splits || REDUCING && (own_split > 0 || active_splits == 1)) return;

// Each slice is prefetched while the previous one is multiplied.
uvec4 fetched[LOADS], fetched_queries[OWN_ROWS];
#define COLUMN(slice, size) const int at = min((slice) * LANES + lane, (size - 1) / 4) * 4, left = size - at;
#define EACH_LINE(first) EACH(i, LOADS) { const index line = min(first + i * THREAD_GROUPS + thread_group, reach - 1);
#define FETCH_KEYS(first, slice) { \
    COLUMN(slice, SIZE) \
    EACH_ROW fetched_queries[r] = $fetch_q(q, own_queries[r] + at, left); \
    EACH_LINE(first) fetched[i] = $fetch_k(k, own_keys + line * k_stride2 + at, left); } }
#define FETCH_VALUES(first, slice) { \
    COLUMN(slice, VALUE_SIZE) \
    EACH_LINE(first) fetched[i] = $fetch_v(v, own_values + line * v_stride2 + at, left); } }

float top[OWN_ROWS], total[OWN_ROWS];
vec4 sums[VALUE_SLICES][OWN_ROWS];
EACH_ROW {
    top[r] = -INFINITY;
    total[r] = 0;
    EACH(slice, VALUE_SLICES) sums[slice][r] = vec4(0);
}
const bool busy = bool(MATRICES) || first_row < queries;
#if MATRICES
// Each query is scaled by a power of two, so that f16 holds it.
EACH_ROW {
    float best = 0;
    for (int slice = 0; slice < SLICES; ++slice) {
        COLUMN(slice, SIZE)
        const vec4 x = abs(widen_query($fetch_q(q, own_queries[r] + at, left)));
        EACH(i, 4) if (x[i] > best) best = x[i];
    }
    query_scales[r] = f16_scale($group_max);
}
#endif
if (reach > 0) FETCH_KEYS(own_split * KEYS, 0)
for (int first = own_split * KEYS; first < reach && !REDUCING; first += active_splits * KEYS) {
    Scores scores[SCORES];
    EACH(i, SCORES) scores[i] = NO_SCORES;
    [[dont_unroll]] for (int slice = 0; slice < SLICES; ++slice) {
        barrier();
        share_keys(slice, fetched_queries, fetched);
        barrier();
        if (slice + 1 < SLICES) FETCH_KEYS(first, slice + 1) else FETCH_VALUES(first, 0)
        if (busy) score(slice, scores);
    }

    float decay[OWN_ROWS];
    vec4 weights[OWN_ROWS];
    own_scores(scores, weights);
    EACH_ROW {
        QUERY
        float best = top[r];
        bvec4 hidden = bvec4(true);
        EACH(j, OWN_KEYS) {
            const index key = min(first + own_key(j), reach - 1);
            const float mask = $mask;
            hidden[j] = first + own_key(j) >= seen[r] || MASKED && mask == -INFINITY;
            // An infinite key must not pass for a hidden one, by a score of minus infinity.
            weights[r][j] = hidden[j] ? -INFINITY : is_finite(weights[r][j]) ? weights[r][j] + mask : NAN;
            if (!is_nan(weights[r][j])) best = max(best, weights[r][j]);
        }
        best = $group_max;
        if (SUBGROUP < LANES) barrier();
        const float shift = best == -INFINITY ? 0.0 : best;
        decay[r] = exp_f32(top[r] - shift);
        top[r] = best;
        total[r] *= decay[r];
        EACH(j, OWN_KEYS) weights[r][j] = exp_f32(weights[r][j] - shift);
        EACH(j, OWN_KEYS) total[r] += weights[r][j];
        share_weights(r, weights[r], hidden);
    }

    int own_seen[OWN_ROWS];
    EACH_ROW own_seen[r] = clamp(seen[r] - first, 0, KEYS);
    [[$unrolling]] for (int slice = 0; slice < VALUE_SLICES; ++slice) {
        if (slice > 0) barrier();
        share_values(fetched);
        barrier();
        if (slice + 1 < VALUE_SLICES) FETCH_VALUES(first, slice + 1)
        else if (first + active_splits * KEYS < reach) FETCH_KEYS(first + active_splits * KEYS, 0)
        vec4 own[OWN_ROWS];
        EACH_ROW own[r] = vec4(0);
        if (busy) weigh_values(own, own_seen);
        EACH_ROW sums[slice][r] = sums[slice][r] * decay[r] + own[r];
    }
}
EACH_ROW {
    total[r] = $group_sum;
    if (SUBGROUP < LANES) barrier();
}

#define PART(block, slice) part_of(scratch, block, (VALUE_SLICES + 1) * OWN_ROWS, (slice) * OWN_ROWS + r).values
#define EACH_SLICE [[$unrolling]] for (int slice = 0; slice < VALUE_SLICES; ++slice)
if ($joins && active_splits > 1) {
    if (busy && !REDUCING) EACH_ROW {
        PART(block, VALUE_SLICES) = vec4(top[r], total[r], 0, 0);
        EACH_SLICE PART(block, slice) = sums[slice][r];
    }
    if (!arrives_last(counters + 4 * tile, active_splits) || !busy) return;
    EACH_ROW {
        top[r] = -INFINITY;
        total[r] = 0;
        EACH_SLICE sums[slice][r] = vec4(0);
    }
    const int TOGETHER = $together;  // parts in flight at once
    for (int next = 0; next < active_splits; next += TOGETHER) EACH_ROW {
        vec4 parts[TOGETHER][VALUE_SLICES + 1];
        EACH(i, TOGETHER) {
            const int other = block - own_split + min(next + i, active_splits - 1);
            parts[i][VALUE_SLICES] = PART(other, VALUE_SLICES);
            EACH_SLICE parts[i][slice] = PART(other, slice);
        }
        EACH(i, TOGETHER) if (next + i < active_splits) {
            const float best = max(top[r], parts[i][VALUE_SLICES].x), shift = best == -INFINITY ? 0.0 : best;
            const float ours = exp_f32(top[r] - shift), theirs = exp_f32(parts[i][VALUE_SLICES].x - shift);
            top[r] = best;
            total[r] = total[r] * ours + parts[i][VALUE_SLICES].y * theirs;
            EACH_SLICE sums[slice][r] = sums[slice][r] * ours + parts[i][slice] * theirs;
        }
    }
}

EACH_ROW if (first_row + r * THREAD_GROUPS < queries) {
    QUERY
    const float factor = total[r] == 0 ? 0.0 : divide(1.0, total[r]);
    EACH_SLICE {
        const int at = (slice * LANES + lane) * 4;
        const index place = ((sequence * tokens + token) * heads + head) * VALUE_SIZE + at;
        const vec4 x = total[r] == 0 ? vec4(0) : sums[slice][r] * factor;
        if (VALUE_SIZE % 4 == 0 && at < VALUE_SIZE) write_quad_f32(result, place, x);
        EACH(i, 4) if (VALUE_SIZE % 4 != 0 && at + i < VALUE_SIZE) write_f32(result, place + i, x[i]);
    }
}
