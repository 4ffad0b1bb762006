// The state's pass through the chunks. Its rows do not meet, so several blocks share a head.
typedef $record R;
constexpr int HEADS = $heads, ROWS = $value_warps * SIDE, SHARES = R::PADDED / ROWS;
const index head = blockIdx.x / SHARES, row = head / HEADS * period * HEADS + head % HEADS;
wait_for_earlier_steps();
$ready
Pass<R, $value_warps, $stages, $copies> pass = {int(blockIdx.x % SHARES * ROWS)};
pass.run($state, R::at(scratch, (int64)head * ((period + SIDE - 1) / SIDE)), ($length + SIDE - 1) / SIDE);
