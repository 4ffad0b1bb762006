// A recurrence program, with a block for each head of each sequence. It takes TILE tokens at a time. A thread
// group runs each token's row programs, and between them the whole block advances the state. With one token
// there is no loop, and the matmuls' weights load together with the state.
const int HEADS = $heads, TILE = $tile;
#if $ragged
const index tokens = token_count($offsets, block / HEADS, period), row = block;
if (tokens == 0 || ($only_short && tokens >= $fewest)) return;
const index first_row = first_token($offsets, block / HEADS, period) * HEADS + block % HEADS;
#else
const index tokens = $tokens, first_row = index(block / HEADS) * tokens * HEADS + block % HEADS;
const index row = first_row;
#endif
const int thread_group = thread / $group, lane = thread % $group, own = thread_group % TILE * TOKEN;
const index first_column = 0;
$starts
vec4 state[VECS];
load_state(state, $state);
const index tokens_seen = $length;
for (index done = 0; done < tokens; done += TILE) {
    const bool live = thread_group < TILE && done + thread_group < tokens;
    const index row = first_row + min(done + thread_group, tokens - 1) * HEADS;
    $before
    barrier();
    const int count = int(clamp(tokens_seen - done, index(0), index(TILE)));
    for (int token = 0; token < count; ++token) advance(state, token * TOKEN);
    barrier();
    $after
}
store_state(state, $state);
