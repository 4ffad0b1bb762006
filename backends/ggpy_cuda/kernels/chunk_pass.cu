// Advances the state through the chunks. Its rows are independent, so several blocks share a head.
typedef $record R;
constexpr int HEADS = $heads, ROWS = $value_warps * SIDE, BLOCKS_PER_HEAD = R::PADDED / ROWS;
const index head = blockIdx.x / BLOCKS_PER_HEAD, row = head / HEADS * period * HEADS + head % HEADS;
pdl_wait();
$ready
Pass<R, $value_warps, $stages, $copies> pass = {int(blockIdx.x % BLOCKS_PER_HEAD * ROWS)};
pass.process($state, R::at(scratch, (int64)head * ((period + SIDE - 1) / SIDE)), ($length + SIDE - 1) / SIDE);
