// Forward substitution, a thread for each column of each right-hand side.
const index own = index(block) * THREADS + thread, matrix = own / columns;
const index start = matrix * size * columns + own % columns;
for (index row = 0; row < size && matrix < matrices; ++row) {
    const index factors = (matrix * size + row) * size, at = start + row * columns;
    float rest = read_f32(b, at);
    for (index known = 0; known < row; ++known) {
        rest -= read_f32(a, factors + known) * read_again(result, start + known * columns);
    }
    write_f32(result, at, divide(rest, read_f32(a, factors + row)));
}
