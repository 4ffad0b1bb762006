// The record of a chunk. A probe is a token's `r`, or past CHUNK its `a`, carried back to the
// chunk's start; its mixes say how much of each token's value it finds on the way.
const int SIZE = $size, PADDED = $padded, HEADS = $heads, CHUNK = $chunk, PROBES = 2 * CHUNK;
const bool DELTA = $delta, KEY_MAJOR = $key_major, LAGGED = $lagged, REWRITES = $rewrites, ONE_DECAY = $one_decay;

// Where its parts start, in floats. Each is laid out so that the pass reads neighbouring quads.
const int KEYS = PROBES * PADDED, REWRITE_KEYS = KEYS + CHUNK * PADDED;
const int MIXES = REWRITE_KEYS + int(REWRITES) * CHUNK * PADDED, DECAY = MIXES + CHUNK * PROBES;
const int VALUES = DECAY + PADDED;  // the pass puts the outputs in their place
const int RECORD_BYTES = 4 * (VALUES + CHUNK * PADDED);

int probe_place(int probe, int key) { return 4 * (key % PROBES / 4 * PADDED + key / PROBES * PROBES + probe); }
int key_place(int key, int token) { return token * PADDED + 4 * key; }  // of every fourth token
int mix_place(int probe, int token) { return MIXES + token / 4 * 4 * PROBES + 4 * probe + token % 4; }

#define QUAD_OF(x, vec) vec4(x[4 * vec], x[4 * vec + 1], x[4 * vec + 2], x[4 * vec + 3])
#define LOOP(i, n) [[$unrolling]] for (int i = 0; i < (n); ++i)
