// One part of a matmul program. Rows vary fastest, so that blocks which share weights run together.
if (const Blocking part{word(row_tiles * $column_tiles), (word)split_tiles, (word)$splits}; block >= part.blocks()) {
    block -= part.blocks(), slot += part.split_blocks();
} else {
    typedef Tile<$rows, $columns, $width, $lanes> Own;
    constexpr int BLOCK_FLOATS = $block_floats;
    const word number = part.tile_of(block), splits = part.splits_of(block), row_tile = number % (word)row_tiles;
    const Own tile{$tile_rows, index(number / (word)row_tiles * Own::COLUMNS), int((block - part.whole()) % splits), (int)splits, slot + block - part.whole()};
    if (tile.rows.count == 0) return;
    float* const staged = tile.staging_buffer(scratch, BLOCK_FLOATS);
    {
        const index row = tile.rows[0];
        $multiply
    }
    const word shares = tile.own_shares(scratch);
    if (!shares) return;
    const bool live = true;
    const index first = tile.first_column + threadIdx.x % Own::LANES * 4;
#pragma unroll 1
    for (int r = threadIdx.x / Own::LANES; r < tile.rows.count; r += Own::PASS) {
        if (!tile.has_row(shares, r)) continue;
        const index row = tile.rows[r];
        $epilogue
    }
    return;
}
