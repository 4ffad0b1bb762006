if (chunk * CHUNK >= tokens_seen) return;
float r[HELD], w[HELD], k[HELD], v[HELD], a[HELD], b[HELD];
$operands

// Shared memory starts with each token's decay, if it has just one, and then its vectors.
const int K = CHUNK, A = K + CHUNK * PADDED, B = A + int(DELTA) * CHUNK * PADDED, W = B + int(REWRITES) * CHUNK * PADDED;
const bool present = THREADS == CHUNK * LANES || own_token < CHUNK;
vec4 probes[2][VECS];
EACH(vec, VECS) {
    const int place = own_token * PADDED + vec * 32 + first;
    probes[0][vec] = QUAD_OF(r, vec);
    probes[1][vec] = DELTA ? QUAD_OF(a, vec) : vec4(0);
    if (present) {
        write_quad_f32(record, VALUES + place, QUAD_OF(v, vec));
        share(K + place, QUAD_OF(k, vec));
        if (DELTA) share(A + place, QUAD_OF(a, vec));
        if (REWRITES) share(B + place, QUAD_OF(b, vec));
        if (!ONE_DECAY) share(W + place, QUAD_OF(w, vec));
    }
}
if (present && first == 0) share(own_token, w[0]);
barrier();

// Each token's keys as they are at the chunk's end.
for (int key = thread; key < PADDED; key += THREADS) {
    float decay = 1;
    for (int four = CHUNK - 4; four >= 0; four -= 4) {
        vec4 keys, rewrite_keys;
        EACH(back, 4) {
            const int place = (four + 3 - back) * PADDED + key;
            keys[3 - back] = shared_float(K + place) * decay;
            if (REWRITES) rewrite_keys[3 - back] = shared_float(B + place) * decay;
            decay *= shared_float(ONE_DECAY ? four + 3 - back : W + place);
        }
        write_quad_f32(record, KEYS + key_place(key, four), keys);
        if (REWRITES) write_quad_f32(record, REWRITE_KEYS + key_place(key, four), rewrite_keys);
    }
    write_f32(record, DECAY + key, decay);
}

// Carry the probes back. Each of a token's threads keeps the mixes of one probe with four earlier tokens. All
// threads run every iteration: NVIDIA's shuffles are ten times slower in a divergent loop.
const int own_kind = first / 16, own_four = first % 16;
vec4 mixes = vec4(0);
[[dont_unroll]] for (int earlier = CHUNK - 1; earlier >= 0; --earlier) {
    const int theirs = (earlier * PADDED + first) / 4;
    const bvec2 passes = bvec2(earlier + int(LAGGED) <= own_token, earlier < own_token);
    vec2 by_k = vec2(0), by_b = vec2(0);
    EACH(vec, VECS) EACH(kind, 1 + int(DELTA)) {
        by_k[kind] += dot(probes[kind][vec], shared_quad(K / 4 + theirs + 8 * vec));
        if (REWRITES) by_b[kind] += dot(probes[kind][vec], shared_quad(B / 4 + theirs + 8 * vec));
    }
    $sums
    if (SUBGROUP < LANES) barrier();
    EACH(vec, VECS) {
        const vec4 decay = ONE_DECAY ? vec4(shared_float(earlier)) : shared_quad(W / 4 + theirs + 8 * vec);
        const vec4 their_a = DELTA ? shared_quad(A / 4 + theirs + 8 * vec) : vec4(0);
        EACH(kind, 1 + int(DELTA)) {
            vec4 carried = probes[kind][vec] * decay;
            if (DELTA) carried += their_a * (REWRITES ? by_b[kind] : by_k[kind]);
            probes[kind][vec] = mix(probes[kind][vec], carried, bvec4(passes[kind]));
        }
    }
    // With the same keys, a token's value and what it recalls are written as one.
    const vec2 both = mix(vec2(0, float(!REWRITES && earlier == own_token)), by_k, passes);
    mixes = mix(mixes, vec4(own_kind == 0 ? both.x : both.y, mixes.xyz), bvec4((earlier & ~3) == own_four));
}
if (present && own_four < CHUNK) write_quad_f32(record, mix_place(own_kind * CHUNK + own_token, own_four), mixes);
EACH(vec, VECS) EACH(kind, 2) {
    if (present) write_quad_f32(record, probe_place(kind * CHUNK + own_token, vec * 32 + first), probes[kind][vec]);
}
