// The tiles of a matmul program. Rows vary fastest, so that blocks which share weights run together.
// Where tiles are too few for the device, `shares` blocks each take a part of the depth.
const int SHARES = $shares;
const int own_share = block % SHARES, place = block / SHARES;
if ($joining && own_share > 0) return;
const int tile = place / row_tiles % $column_tiles;
#if $grouped
const ivec4 range = read_quad_i32(ranges, 4 * (place % row_tiles));
const index first_row = range.x, last_row = range.y;
if (first_row > last_row) return;
#define ROW_AT(line) index(read_i32(order, min(first_row + (line), last_row)))
#else
const index matrix = place / row_tiles / $column_tiles;
const index first_row = matrix * period + index(place % row_tiles) * ROWS, last_row = (matrix + 1) * period - 1;
#define ROW_AT(line) min(first_row + (line), last_row)
#endif
#define FIRST_OF(steps, share) (CEIL_DIV(steps, SHARES) * (share))
#define STOP_OF(steps, share) ($joining ? 0 : min(FIRST_OF(steps, share + 1), steps))
$parts
