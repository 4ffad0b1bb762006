// A recurrence program: a block for each head of each sequence. It takes TILE tokens at a time.
// A team runs the row programs of each, and between them the whole block steps through the tile.
// With one token there is no loop, and the weights of its matmuls load beside the state.
const int HEADS = $heads, TILE = $tile;
const index tokens = $tokens, first_row = index(block / HEADS) * tokens * HEADS + block % HEADS;
const int team = thread / $team, lane = thread % $team, own = team % TILE * TOKEN;
const index row = first_row, first_column = 0;
$starts
vec4 state[RUNS];
load_state(state, $state);
const index tokens_seen = $length;
for (index done = 0; done < tokens; done += TILE) {
    const bool live = team < TILE && done + team < tokens;
    const index row = first_row + min(done + team, tokens - 1) * HEADS;
    $before
    barrier();
    const int count = int(clamp(tokens_seen - done, index(0), index(TILE)));
    for (int token = 0; token < count; ++token) advance(state, token * TOKEN);
    barrier();
    $after
}
store_state(state, $state);
