// The tiles of a matmul program. Rows vary fastest, so that blocks which share weights run together.
constexpr int ROWS = $rows;
const index row_tiles = (period + ROWS - 1) / ROWS;
const index block = blockIdx.x / row_tiles % $column_tiles, matrix = blockIdx.x / row_tiles / $column_tiles;
const index first_row = matrix * period + blockIdx.x % row_tiles * ROWS, end_row = (matrix + 1) * period;
wait_for_earlier_steps();
$parts
