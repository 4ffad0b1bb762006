// In f32 throughout, 32 values of each line at a time.
for (int now = start; now < stop; ++now) {
    const int k = 32 * now, PIECES = 32 / $piece, QUADS = $piece / 4;
    EACH(i, ROWS * 8 / THREADS) {
        const int line = (i * THREADS + thread) / 8;
        const address x = $plane + address(ROW_AT(line)) * (CEIL_DIV($depth, 64) * 64 * 4);
        quads[line * PITCH + thread % 8] = floatBitsToUint(read_quad_f32(x, k + thread % 8 * 4));
    }
    EACH(i, CEIL_DIV(COLUMNS * PIECES, THREADS)) {
        const int line = (i * THREADS + thread) / PIECES, own = k + thread % PIECES * $piece;
        if (line < COLUMNS) {
            const index at = $offset + min(first_column + line, index($width - 1)) * $stride + own;
            vec4 w[QUADS];
            EACH(j, QUADS) w[j] = vec4(0);
            if (own < $depth) unpack($fetch($buffer, at, $depth - own), w);
            EACH(j, QUADS) quads[(ROWS + line) * PITCH + thread % PIECES * QUADS + j] = floatBitsToUint(w[j]);
        }
    }
    barrier();
    [[dont_unroll]] for (int j = 0; j < 8; ++j) {
        vec4 x[OWN_ROWS];
        EACH(r, OWN_ROWS) x[r] = shared_quad(own_row(r) * PITCH + j);
        EACH(c, OWN_QUADS) EACH(i, 4) {
            const vec4 w = shared_quad((ROWS + own_column(c) + i) * PITCH + j);
            EACH(r, OWN_ROWS) $sums[r][c][i] += dot(x[r], w);
        }
    }
    barrier();
}
