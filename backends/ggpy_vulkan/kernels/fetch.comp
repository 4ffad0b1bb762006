// A piece of each of this thread's columns, for each of the next trips.
EACH(c, $columns) EACH(trip, $ahead) {
    const index column = min(first_column + thread / $lanes * $columns + c, index($width - 1));
    const int k = min(($first_trip + trip) * $lanes + thread % $lanes, ($depth - 1) / $piece) * $piece;
    $name[trip][c] = $fetch($buffer, $offset + column * $stride + k, $depth - k);
}
