// The running sum of a row, by one block, THREADS values at a time. The reach of each thread's sum
// doubles at every round, which reads one half of shared memory and writes the other.
const index start = index(block) * width;
float carried = 0;
for (index first = 0; first < width; first += THREADS) {
    const index at = first + thread;
    float sum = at < width ? read_f32(x, start + at) : 0.0;
    int side = 0;
    for (int reach = 1; reach <= THREADS; reach *= 2) {
        side = THREADS - side;
        share(side + thread, sum);
        barrier();
        if (thread >= reach) sum += shared_float(side + thread - reach);
    }
    if (at < width) write_f32(result, start + at, carried + sum);
    carried += shared_float(side + THREADS - 1);
    barrier();
}
