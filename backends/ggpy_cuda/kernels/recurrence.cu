// A recurrence program, with a block for each head of each sequence. It takes TILE tokens at a time. A thread
// group runs each token's row programs, and between them the whole block advances the state. With one token
// there is no loop. The state and the matmuls' weights are prefetched before the PDL wait.
typedef Head<$size, $delta, $key_major, $lagged> Rule;
constexpr int HEADS = $heads, TILE = $tile;
#if $ragged
pdl_wait();
const index tokens = token_count($offsets, blockIdx.x / HEADS, period), row = blockIdx.x;
if (tokens == 0 || ($only_short && tokens >= $fewest)) return;
const index first_row = first_token($offsets, blockIdx.x / HEADS, period) * HEADS + blockIdx.x % HEADS;
#else
const index tokens = $tokens, first_row = (index)blockIdx.x / HEADS * tokens * HEADS + blockIdx.x % HEADS;
const index row = first_row;
#endif
const int thread_group = threadIdx.x / $lanes, lane = threadIdx.x % $lanes;
Rule::Token* const tile = $space;
Rule::Token& own = tile[thread_group % TILE];
Rule head;
$matmuls
$early
pdl_wait();
$ready
const index length = $length;
for (index done = 0; done < tokens; done += TILE) {
    const bool live = thread_group < TILE && done + thread_group < tokens;
    const index row = first_row + min(done + thread_group, tokens - 1) * HEADS;
    $before
#if $staged
    cp_async_wait<0>();
    __syncthreads();
    if (length > 0) Rule::advance_staged(tile[0], $state_room, $state);
#else
    __syncthreads();
    for (int token = 0; token < TILE && done + token < length; ++token) head.advance(tile[token]);
    if (done + TILE >= tokens) head.store($state);
#endif
    __syncthreads();
    $after
}
