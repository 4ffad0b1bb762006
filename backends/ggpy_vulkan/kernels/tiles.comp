// The tiles of a matmul program. Rows vary fastest, so that blocks which share weights run together.
const uint row_tiles = uint(CEIL_DIV(period, ROWS));
const int tile = int(uint(block) / row_tiles % $column_tiles);
const index matrix = index(uint(block) / row_tiles / $column_tiles);
const index first_row = matrix * period + index(uint(block) % row_tiles) * ROWS;
const index last_row = (matrix + 1) * period - 1;
$parts
