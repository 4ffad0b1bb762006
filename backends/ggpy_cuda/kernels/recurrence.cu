// A recurrence program: a block for each head of each sequence. It takes TILE tokens at a time.
// A team runs the row programs of each, and between them the whole block steps through the tile.
// With one token there is no loop. The state and the matmuls' weights load ahead of the wait.
typedef Head<$size, $delta, $key_major, $lagged> Rule;
constexpr int HEADS = $heads, TILE = $tile;
const index tokens = $tokens, first_row = (index)blockIdx.x / HEADS * tokens * HEADS + blockIdx.x % HEADS;
const int team = threadIdx.x / $lanes, lane = threadIdx.x % $lanes;
Rule::Token* const tile = $room;
Rule::Token& own = tile[team % TILE];
const index row = first_row;
Rule head;
$products
$early
wait_for_earlier_steps();
$ready
const index length = $length;
for (index done = 0; done < tokens; done += TILE) {
    const bool live = team < TILE && done + team < tokens;
    const index row = first_row + min(done + team, tokens - 1) * HEADS;
    $before
    $collect
    __syncthreads();
    for (int token = 0; token < TILE && done + token < length; ++token) head.step(tile[token]);
    if (done + TILE >= tokens) head.store($state);
    __syncthreads();
    $after
}
