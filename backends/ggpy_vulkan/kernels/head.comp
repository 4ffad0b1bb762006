// One head's state, in the registers of a block: SHARERS threads for each value, sharing its keys.
// A token's vectors lie in shared memory, each with zeros from SIZE up to PADDED.
const int SIZE = $size, PADDED = $padded, SHARERS = $lanes, RUNS = PADDED / (4 * SHARERS);
const bool STATE_IN_RUNS = SIZE == PADDED && !$key_major;
const int R = 0, W = 1, K = 2, V = 3, A = 4, B = 5, OUT = 6, TOKEN = 7 * PADDED;

int own_value() { return thread / SHARERS; }
int own_key(int run) { return (run * SHARERS + thread % SHARERS) * 4; }
bool in_state(int key) { return key < SIZE && (THREADS == SIZE * SHARERS || own_value() < SIZE); }
int state_place(int key) { return $key_major ? key * SIZE + own_value() : own_value() * SIZE + key; }
vec4 own_part(int token, int vector, int run) { return shared_quad(token + vector * PADDED + own_key(run) >> 2); }

void load_state(out vec4 state[RUNS], address memory) {
    EACH(run, RUNS) {
        const int key = own_key(run);
        state[run] = vec4(0);
        if (STATE_IN_RUNS && in_state(0)) state[run] = read_quad_again(memory, state_place(key));
        EACH(i, 4) if (!STATE_IN_RUNS && in_state(key + i)) state[run][i] = read_again(memory, state_place(key + i));
    }
}

void store_state(vec4 state[RUNS], address memory) {
    EACH(run, RUNS) {
        const int key = own_key(run);
        if (STATE_IN_RUNS && in_state(0)) write_quad_f32(memory, state_place(key), state[run]);
        EACH(i, 4) if (!STATE_IN_RUNS && in_state(key + i)) write_f32(memory, state_place(key + i), state[run][i]);
    }
}

float state_times(vec4 state[RUNS], int token, int vector) {
    vec4 sums = state[0] * own_part(token, vector, 0);
    EACH(run, RUNS - 1) sums += state[run + 1] * own_part(token, vector, run + 1);
    return subgroup_sum((sums.x + sums.y) + (sums.z + sums.w), SHARERS);
}

void advance(inout vec4 state[RUNS], int token) {
    float result, recalled;
    if ($lagged) result = state_times(state, token, R);
    if ($delta) recalled = state_times(state, token, A);
    const float v = shared_float(token + V * PADDED + min(own_value(), PADDED - 1));
    EACH(run, RUNS) {
        state[run] = state[run] * own_part(token, W, run) + v * own_part(token, K, run);
        if ($delta) state[run] += recalled * own_part(token, B, run);
    }
    if (!$lagged) result = state_times(state, token, R);
    if (thread % SHARERS == 0 && in_state(0)) share(token + OUT * PADDED + own_value(), result);
}
