// One head's state, in the registers of a block: SHARERS threads for each value, sharing its keys.
// A token's vectors lie in shared memory, each with zeros from SIZE up to PADDED.
const int SIZE = $size, PADDED = $padded, SHARERS = $lanes, VECS = PADDED / (4 * SHARERS);
const bool STATE_VECTORISED = SIZE == PADDED && !$key_major;
const int R = 0, W = 1, K = 2, V = 3, A = 4, B = 5, OUT = 6, TOKEN = 7 * PADDED;

int own_value() { return thread / SHARERS; }
int own_key(int vec) { return (vec * SHARERS + thread % SHARERS) * 4; }
bool in_state(int key) { return key < SIZE && (THREADS == SIZE * SHARERS || own_value() < SIZE); }
int state_place(int key) { return $key_major ? key * SIZE + own_value() : own_value() * SIZE + key; }
vec4 own_part(int token, int vector, int vec) { return shared_quad(token + vector * PADDED + own_key(vec) >> 2); }

void load_state(out vec4 state[VECS], address memory) {
    EACH(vec, VECS) {
        const int key = own_key(vec);
        state[vec] = vec4(0);
        if (STATE_VECTORISED && in_state(0)) state[vec] = read_quad_again(memory, state_place(key));
        EACH(i, 4) if (!STATE_VECTORISED && in_state(key + i)) state[vec][i] = read_again(memory, state_place(key + i));
    }
}

void store_state(vec4 state[VECS], address memory) {
    EACH(vec, VECS) {
        const int key = own_key(vec);
        if (STATE_VECTORISED && in_state(0)) write_quad_f32(memory, state_place(key), state[vec]);
        EACH(i, 4) if (!STATE_VECTORISED && in_state(key + i)) write_f32(memory, state_place(key + i), state[vec][i]);
    }
}

float state_times(vec4 state[VECS], int token, int vector) {
    vec4 sums = state[0] * own_part(token, vector, 0);
    EACH(vec, VECS - 1) sums += state[vec + 1] * own_part(token, vector, vec + 1);
    return subgroup_sum((sums.x + sums.y) + (sums.z + sums.w), SHARERS);
}

void advance(inout vec4 state[VECS], int token) {
    float result, recalled;
    if ($lagged) result = state_times(state, token, R);
    if ($delta) recalled = state_times(state, token, A);
    const float v = shared_float(token + V * PADDED + min(own_value(), PADDED - 1));
    EACH(vec, VECS) {
        state[vec] = state[vec] * own_part(token, W, vec) + v * own_part(token, K, vec);
        if ($delta) state[vec] += recalled * own_part(token, B, vec);
    }
    if (!$lagged) result = state_times(state, token, R);
    if (thread % SHARERS == 0 && in_state(0)) share(token + OUT * PADDED + own_value(), result);
}
