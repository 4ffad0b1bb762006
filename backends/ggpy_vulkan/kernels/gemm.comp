// One part of a matmul program, for a tile of rows that share their weights.
const index first_column = index(tile - $first_tile) * COLUMNS, first = first_column + own_column(0);
const index row = first_row;
$starts
$multiply
[[dont_unroll]] for (int r = 0; r < OWN_ROWS; ++r) {
    const bool live = first_row + own_row(r) <= last_row;
    const index row = min(first_row + own_row(r), last_row);
    $epilogue
}
