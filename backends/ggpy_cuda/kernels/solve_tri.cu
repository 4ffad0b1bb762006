// Forward substitution, a thread for each column of each right-hand side.
const index thread = (index)blockIdx.x * THREADS + threadIdx.x;
const index matrix = thread / columns, start = matrix * size * columns + thread % columns;
pdl_wait();
if (matrix >= matrices) return;
for (index row = 0; row < size; ++row) {
    const float* const factors = a + (matrix * size + row) * size;
    float rest = b[start + row * columns];
    for (index known = 0; known < row; ++known) rest -= factors[known] * out[start + known * columns];
    out[start + row * columns] = rest / factors[row];
}
