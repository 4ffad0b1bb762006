// A recurrence program: a block for each head of each sequence. It takes TILE tokens at a time.
// A warp runs the row programs of each, and between them the whole block steps through the tile.
// With one token there is no loop, and the weights of its matmuls load ahead of the wait.
typedef Head<$size, $delta, $key_major, $lagged> Rule;
constexpr int HEADS = $heads, TILE = $tile;
const index tokens = $tokens, first_row = (index)blockIdx.x / HEADS * tokens * HEADS + blockIdx.x % HEADS;
const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
Rule::Token* const tile = (Rule::Token*)shared;
Rule::Token& own = tile[warp % TILE];
float* const partials = (float*)(tile + TILE);
const index row = first_row;
$early
wait_for_earlier_steps();
$ready
Rule head;
head.load($state);
const index length = $length;
for (index done = 0; done < tokens; done += TILE) {
    const bool live = warp < TILE && done + warp < tokens;
    const index row = first_row + min(done + warp, tokens - 1) * HEADS;
    $before
    __syncthreads();
    for (int token = 0; token < TILE && done + token < length; ++token) head.step(tile[token]);
    __syncthreads();
    $after
}
head.store($state);
