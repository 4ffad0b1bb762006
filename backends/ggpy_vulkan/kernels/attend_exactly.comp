// Attention's two products in f32. Shared memory has a line for each query, with a slice of it or
// with its weights, and a line for each key, with a slice of it or of its value.
const int PITCH = LANES + 1;
int query_line(int r) { return (r * THREAD_GROUPS + thread_group) * PITCH; }
int key_line(int key) { return (ROWS + key) * PITCH; }
int own_key(int j) { return j * LANES + lane; }

#define Scores vec4
#define NO_SCORES vec4(0)
const int SCORES = OWN_ROWS;

void share_keys(int slice, uvec4 queries[OWN_ROWS], uvec4 keys[LOADS]) {
    EACH_ROW share(4 * (query_line(r) + lane), widen_query(queries[r]));
    EACH(i, LOADS) share(4 * (key_line(i * THREAD_GROUPS + thread_group) + lane), widen_key(keys[i]));
}

void score(int slice, inout Scores scores[SCORES]) {
    for (int quad = 0; quad < (QUADS % LANES == 0 ? LANES : min(LANES, QUADS - slice * LANES)); ++quad) {
        vec4 x[OWN_ROWS];
        EACH_ROW x[r] = shared_quad(query_line(r) + quad);
        EACH(j, OWN_KEYS) {
            const vec4 y = shared_quad(key_line(own_key(j)) + quad);
            EACH_ROW EACH(i, 4) scores[r][j] += x[r][i] * y[i];
        }
    }
}

void own_scores(Scores scores[SCORES], out vec4 own[OWN_ROWS]) {
    barrier();
    own = scores;
}

// A key that a query does not see may hold anything, and a weight of 0 would not hide a NaN. So its
// weight is -0, which tells it from a key that is seen and whose weight has underflowed.
const uint HIDDEN = 0x80000000u;

void share_weights(int r, vec4 weights, bvec4 hidden) {
    EACH(j, OWN_KEYS) share(4 * query_line(r) + own_key(j), MASKED && hidden[j] ? float_bits(HIDDEN) : weights[j]);
}

void add_value(inout vec4 sum, float weight, vec4 value) {
    if (!MASKED || floatBitsToUint(weight) != HIDDEN) sum += weight * value;
}

void share_values(uvec4 values[LOADS]) {
    EACH(i, LOADS) share(4 * (key_line(i * THREAD_GROUPS + thread_group) + lane), widen_value(values[i]));
}

void weigh_values(inout vec4 sums[OWN_ROWS], int seen[OWN_ROWS]) {
    int least = KEYS, most = 0;
    EACH_ROW least = min(least, seen[r]), most = max(most, seen[r]);
    for (int four = 0; four < least / 4; ++four) {
        vec4 weights[OWN_ROWS];
        EACH_ROW weights[r] = shared_quad(query_line(r) + four);
        EACH(i, 4) {
            const vec4 y = shared_quad(key_line(4 * four + i) + lane);
            EACH_ROW add_value(sums[r], weights[r][i], y);
        }
    }
    for (int key = least & ~3; key < most; ++key) {
        const vec4 y = shared_quad(key_line(key) + lane);
        EACH_ROW if (key < seen[r]) add_value(sums[r], shared_float(4 * query_line(r) + key), y);
    }
}
