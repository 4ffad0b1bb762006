// A tile of one matmul, over this block's share of K. The body adds its steps from `start` to `stop`.
vec4 $sums[OWN_ROWS][OWN_QUADS];
EACH(r, OWN_ROWS) EACH(c, OWN_QUADS) $sums[r][c] = vec4(0);
{
    const int STEPS = CEIL_DIV($depth, $step), own_start = FIRST_OF(STEPS, own_share), own_stop = STOP_OF(STEPS, own_share);
#if $segment
    // One f32 sum over a long K would drift, so each segment of it is summed apart.
    vec4 earlier[OWN_ROWS][OWN_QUADS] = $sums;
    for (int start = own_start; start < own_stop; start += $segment) {
        const int stop = min(start + $segment, own_stop);
#else
    const int start = own_start, stop = own_stop;
#endif
$body
#if $segment
        EACH(r, OWN_ROWS) EACH(c, OWN_QUADS) EACH(i, 4) compensate(earlier[r][c][i], $sums[r][c][i]);
    }
    EACH(r, OWN_ROWS) EACH(c, OWN_QUADS) $sums[r][c] += earlier[r][c];
#endif
}
