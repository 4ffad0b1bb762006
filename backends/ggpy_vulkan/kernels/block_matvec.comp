// In each round, a thread group multiplies COLUMNS rows of weights by ROWS rows of activations, and each of its
// subgroups leaves their sums in shared memory.
{
    const int LANES = $lanes, COLUMNS = $columns, ROWS = $rows, AHEAD = $ahead, FRAGMENT = $fragment, QUADS = FRAGMENT / 4;
    const int ITERATIONS = CEIL_DIV($k, LANES * FRAGMENT), SUMS = COLUMNS * $padded_rows;
    $fetch_first
    [[dont_unroll]] for (int round = 0; round < $rounds; ++round) {
        float sums[SUMS], earlier[SUMS];
        EACH(c, SUMS) sums[c] = earlier[c] = 0;
        [[dont_unroll]] for (int first_iteration = 0; first_iteration < ITERATIONS; first_iteration += AHEAD) {
            const bool last = ITERATIONS <= AHEAD || first_iteration + AHEAD >= ITERATIONS;
            $fetch_before
            EACH(iteration, AHEAD) {
                // A lane past the row's end works too, and drops its sums. A branch here can double the kernel's time.
                const bool EVEN = $k % (AHEAD * LANES * FRAGMENT) == 0;
                const int own_k = ((first_iteration + iteration) * LANES + thread % LANES) * FRAGMENT;
                const int k = EVEN ? own_k : min(own_k, ($k - 1) / FRAGMENT * FRAGMENT);
                const float before[SUMS] = sums;
#if $is_q8
                Bytes w[COLUMNS];
                EACH(c, COLUMNS) w[c] = as_bytes(decode($held[iteration][c], k));
                EACH(r, ROWS) {
                    const Bytes x = $activations;
                    EACH(c, COLUMNS) add_dot(sums[r * COLUMNS + c], w[c], x, $whole, $shifted);
                }
#else
                vec4 w[COLUMNS][QUADS];
                EACH(c, COLUMNS) unpack($held[iteration][c], k, w[c]);
                EACH(r, ROWS) EACH(j, QUADS) {
                    const vec4 x = $activations;
                    EACH(c, COLUMNS) EACH(i, 4) sums[r * COLUMNS + c] += w[c][j][i] * x[i];
                }
#endif
                if (!EVEN) EACH(c, SUMS) sums[c] = mix(before[c], sums[c], own_k < $k);
            }
            if (!last || round + 1 < $rounds) {
                $fetch_after
            }
            if ($long_sum) EACH(c, SUMS) compensate(earlier[c], sums[c]);
        }
        if ($long_sum) EACH(c, SUMS) sums[c] += earlier[c];

        // While a lane has several sums, it hands half of them to its partner, so that the work halves too.
        const int SHARING = min(LANES, SUBGROUP), KEPT = CEIL_DIV(SUMS, SHARING), COPIES = CEIL_DIV(SHARING, SUMS);
        EACH(level, LEVELS) {
            const int distance = SHARING >> level + 1, count = SUMS >> level + 1;
            const bool upper = (thread & distance) != 0;
            EACH(i, SUMS / 2) if (distance > 0 && i < count) {
                const float low = sums[i], high = sums[i + count];
                sums[i] = (upper ? high : low) + of_partner(upper ? low : high, distance);
            }
            if (distance > 0 && count == 0) sums[0] += of_partner(sums[0], distance);
        }
        EACH(i, KEPT) if (thread % COPIES == 0) {
            const int own = thread % SHARING / COPIES * KEPT + i;
            const int column = (round * (THREADS / LANES) + thread / LANES) * COLUMNS + own % COLUMNS;
            share($partials + (thread % LANES / SHARING * $padded_rows + own / COLUMNS) * $block_columns + column, sums[i]);
        }
    }
}
