// A fragment of each of this thread's columns, for each of the next iterations.
EACH(c, $columns) EACH(iteration, $ahead) {
    const index column = min(first_column + thread / $lanes * $columns + c, index($width - 1));
    const int k = min(($first_iteration + iteration) * $lanes + thread % $lanes, ($k - 1) / $fragment) * $fragment;
    $name[iteration][c] = $fetch($buffer, $offset + column * $stride + k, $k - k);
}
