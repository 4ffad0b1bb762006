// Takes one state through the `chunks` records from `record` on. Each part of the next record is prefetched as
// soon as its registers are free.
const address memory = $state;

#define EACH_CELL EACH(q, QUADS) EACH(i, 4) if (SIZE == PADDED || max(lane, first_value + 4 * q + i) < SIZE)
#define CELL (KEY_MAJOR ? lane * SIZE + first_value + 4 * q + i : (first_value + 4 * q + i) * SIZE + lane)
#define VALUE_PLACE(quad) (VALUES + (quad) / QUADS * PADDED + first_value + (quad) % QUADS * 4)
#define FETCH_PROBES(from) \
    EACH(j, PROBES / 4) probes[j] = read_quad_f32(from, 4 * (j * PADDED + lane)); \
    EACH(j, VALUE_LOADS) values[j] = read_quad_again(from, VALUE_PLACE(min(j * PADDED + lane, CHUNK * QUADS - 1)));
#define FETCH_MIXES(from) EACH(j, CHUNK / 4) mixes[j] = read_quad_f32(from, mix_place(probe, 4 * j));
#define FETCH_KEYS(from) \
    decay = read_f32(from, DECAY + lane); \
    EACH(j, CHUNK / 4) keys[j] = read_quad_f32(from, KEYS + key_place(lane, 4 * j)); \
    EACH(j, CHUNK / 4) if (REWRITES) rewrite_keys[j] = read_quad_f32(from, REWRITE_KEYS + key_place(lane, 4 * j));

vec4 state[QUADS], probes[PROBES / 4], values[VALUE_LOADS], mixes[CHUNK / 4], keys[CHUNK / 4], rewrite_keys[CHUNK / 4];
float decay;
FETCH_PROBES(record) FETCH_MIXES(record) FETCH_KEYS(record)
EACH(q, QUADS) state[q] = vec4(0);
EACH_CELL state[q][i] = read_again(memory, CELL);

for (int chunk = 0; chunk < chunks; ++chunk, record += RECORD_BYTES) {
    const address next = record + (chunk + 1 < chunks ? RECORD_BYTES : 0);
    EACH(q, QUADS) share(4 * (STATE + q * PADDED + lane), state[q]);
    EACH(j, VALUE_LOADS) if (j * PADDED + lane < CHUNK * QUADS) share(4 * (WRITTEN + j * PADDED + lane), values[j]);
    barrier();

    vec4 partial[QUADS];
    EACH(q, QUADS) partial[q] = vec4(0);
    LOOP(key, PROBES) EACH(q, QUADS) partial[q] += probes[key / 4][key % 4] * shared_quad(STATE + q * PADDED + split * PROBES + key);
    FETCH_PROBES(next)
    barrier();
    EACH(q, QUADS) share(4 * (STATE + q * PADDED + lane), partial[q]);
    barrier();

    EACH(iteration, CEIL_DIV(QUADS, SPLITS)) {
        const int q = iteration * SPLITS + split;
        if (q >= QUADS) break;
        vec4 found = vec4(0);
        LOOP(other, SPLITS) found += shared_quad(STATE + q * PADDED + other * PROBES + probe);
        // A later token's value may be anything, and its mix of 0 would not hide a NaN.
        LOOP(token, CHUNK) {
            const vec4 more = found + mixes[token / 4][token % 4] * shared_quad(WRITTEN + token * QUADS + q);
            found = mix(found, more, bvec4(token < tokens_mixed));
        }
        if (probe < CHUNK) write_quad_f32(record, VALUE_PLACE(probe * QUADS + q), found);
        else share(4 * (RECALLED + (probe - CHUNK) * QUADS + q), found);
    }
    FETCH_MIXES(next)
    barrier();

    EACH(q, QUADS) state[q] *= decay;
    LOOP(token, CHUNK) EACH(q, QUADS) {
        state[q] += keys[token / 4][token % 4] * shared_quad((DELTA && !REWRITES ? RECALLED : WRITTEN) + token * QUADS + q);
        if (REWRITES) state[q] += rewrite_keys[token / 4][token % 4] * shared_quad(RECALLED + token * QUADS + q);
    }
    FETCH_KEYS(next)
    barrier();
}
EACH_CELL write_f32(memory, CELL, state[q][i]);
