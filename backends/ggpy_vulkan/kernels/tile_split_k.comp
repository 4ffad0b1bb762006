// A tile's partial sums over one split of K, for matmul `dot` of its part. Only `rows` rows exist.
#define EACH_SUM EACH(r, OWN_ROWS) if (own_row(r) < rows) EACH(c, OWN_QUADS)
#define SUM_OF(block) part_of(parts, block, $max_dots * OWN_ROWS * OWN_QUADS, (dot * OWN_ROWS + r) * OWN_QUADS + c).values

void leave_sums(vec4 sums[OWN_ROWS][OWN_QUADS], address parts, int dot, index rows, int block) {
    EACH_SUM SUM_OF(block) = sums[r][c];
}

void add_sums(out vec4 sums[OWN_ROWS][OWN_QUADS], address parts, int dot, index rows, int first, int splits) {
    const int TOGETHER = CEIL_DIV(16, OWN_ROWS * OWN_QUADS);  // splits in flight at once
    EACH(r, OWN_ROWS) EACH(c, OWN_QUADS) sums[r][c] = vec4(0);
    for (int next = 0; next < splits; next += TOGETHER) EACH_SUM EACH(i, TOGETHER) {
        const vec4 part = SUM_OF(first + min(next + i, splits - 1));
        sums[r][c] += next + i < splits ? part : vec4(0);
    }
}
