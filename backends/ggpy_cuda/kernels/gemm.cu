// One part of a matmul program, for a tile of rows that share their weights.
const Tile<ROWS> tile{first_row, end_row, (block - $first_block) * TILE_COLUMNS};
const index first = tile.first_column + tile.own_column();
$sums
{
    const index row = first_row;
    $multiply
}
EACH(r, tile.OWN_ROWS) {
    const bool live = first_row + tile.own_row(r) < end_row;
    const index row = tile.row(tile.own_row(r));
    $epilogue
}
