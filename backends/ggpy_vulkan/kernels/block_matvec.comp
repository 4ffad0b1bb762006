// Each thread group multiplies its COLUMNS rows of weights, and each of its subgroups leaves their sums in shared memory.
{
    const int LANES = $lanes, COLUMNS = $columns, AHEAD = $ahead, FRAGMENT = $fragment, QUADS = FRAGMENT / 4;
    float sums[COLUMNS], earlier[COLUMNS];
    EACH(c, COLUMNS) sums[c] = earlier[c] = 0;
    for (int first_iteration = 0; first_iteration < CEIL_DIV($k, LANES * FRAGMENT); first_iteration += AHEAD) {
        if (first_iteration > 0 || !$early) {
            $fetch_more
        }
        EACH(iteration, AHEAD) {
            const int k = ((first_iteration + iteration) * LANES + thread % LANES) * FRAGMENT;
            if ($k % (AHEAD * LANES * FRAGMENT) == 0 || k < $k) {
#if $is_q8
                const Q8Activations x = $activations;
                EACH(c, COLUMNS) sums[c] += dot_bytes($name[iteration][c], x);
#else
                vec4 x[QUADS], w[QUADS];
                EACH(j, QUADS) x[j] = $activations;
                EACH(c, COLUMNS) {
                    unpack($name[iteration][c], w);
                    EACH(j, QUADS) sums[c] += dot(w[j], x[j]);
                }
#endif
            }
        }
        if ($long_sum) EACH(c, COLUMNS) compensate(earlier[c], sums[c]);
    }
    if ($long_sum) EACH(c, COLUMNS) sums[c] += earlier[c];

    // While a lane has several sums, it hands half of them to its partner, so that the work halves too.
    const int SHARING = min(LANES, SUBGROUP), KEPT = CEIL_DIV(COLUMNS, SHARING), COPIES = CEIL_DIV(SHARING, COLUMNS);
    EACH(level, LEVELS) {
        const int distance = SHARING >> level + 1, count = COLUMNS >> level + 1;
        const bool upper = (thread & distance) != 0;
        EACH(i, COLUMNS / 2) if (distance > 0 && i < count) {
            const float low = sums[i], high = sums[i + count];
            sums[i] = (upper ? high : low) + of_partner(upper ? low : high, distance);
        }
        if (distance > 0 && count == 0) sums[0] += of_partner(sums[0], distance);
    }
    const int column = thread / LANES * COLUMNS + thread % SHARING / COPIES * KEPT;
    EACH(i, KEPT) if (thread % COPIES == 0) {
        share($partials + (column + i) * (LANES / SHARING) + thread % LANES / SHARING, sums[i]);
    }
}
