// Attention for one head of one token, THREADS keys at a time, with a running softmax.
// A thread scores one key. Then teams of LANES threads share out the keys to sum their values.
const int SIZE = $size, VALUE_SIZE = $value_size, LANES = $lanes, TEAMS = THREADS / LANES, OWN = $own;
const int QUERY = $query, WEIGHTS = $weights, SUMS = $sums, TOGETHER = $together;
const index head = block % heads, token = block / heads % tokens, sequence = block / heads / tokens;
const index slot = clamp(index($slot), index(0), slots - 1);
const index seen = min(min(index($length), index($position) + 1), keys);
const index own_keys = slot * k_stride0 + head / group * k_stride1;
const index own_values = slot * v_stride0 + head / group * v_stride1;
const index own_query = sequence * q_stride0 + head * q_stride1 + token * q_stride2;
for (int i = thread; i < CEIL_DIV(SIZE, 4) * 4; i += THREADS) {
    share(4 * QUERY + i, i < SIZE ? read_$q_type(q, own_query + i) * $scale : 0.0);
}
barrier();

float top = -INFINITY, total = 0;
vec4 sums[OWN];
EACH(i, OWN) sums[i] = vec4(0);
for (index first = 0; first < seen; first += THREADS) {
    const index key = min(first + thread, seen - 1), start = own_keys + key * k_stride2;
    float exact = $mask;
    for (int at = 0; at < SIZE; at += 4) {
        const vec4 x = $keys_in_runs ? read_quad_$k_type(k, start + at) : read_loose_$k_type(k, start + at, SIZE - at);
        exact += dot(x, shared_quad(QUERY + at / 4));
    }
    if (first + thread >= seen) exact = -INFINITY;
    const float score = is_nan(exact) ? -INFINITY : exact, new_top = max(top, $largest);
    const float shift = new_top == -INFINITY ? 0.0 : new_top;
    const float weight = exp_f32(exact - shift), decay = exp_f32(top - shift);
    top = new_top;
    total = total * decay + weight;
    EACH(i, OWN) sums[i] *= decay;
    share(4 * WEIGHTS + thread, weight);
    barrier();
    // Past the last key, weights are zero. TOGETHER loads are in flight at once.
    const int count = int(min(seen - first, index(THREADS)));
    for (int next = thread / LANES; next < count; next += TEAMS * TOGETHER) EACH(j, TOGETHER) {
        const int other = next + j * TEAMS;
        const float part = other < count ? shared_float(4 * WEIGHTS + other) : 0.0;
        const index values = own_values + (first + min(other, count - 1)) * v_stride2;
        EACH(i, OWN) {
            const int at = min(i * LANES + thread % LANES, (VALUE_SIZE - 1) / 4) * 4;
            const vec4 x = $values_in_runs ? read_quad_$v_type(v, values + at) : read_loose_$v_type(v, values + at, VALUE_SIZE - at);
            if (other < count) sums[i] += part * x;
        }
    }
    barrier();
}

EACH(i, OWN) quads[SUMS + (thread / LANES * OWN + i) * LANES + thread % LANES] = floatBitsToUint(sums[i]);
total = $total;
barrier();
for (int i = thread; i < VALUE_SIZE; i += THREADS) {
    float sum = 0;
    for (int team = 0; team < TEAMS; ++team) sum += shared_float(4 * (SUMS + team * OWN * LANES) + i);
    write_f32(result, index(block) * VALUE_SIZE + i, total == 0 ? 0.0 : divide(sum, total));
}
