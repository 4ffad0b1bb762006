// The running sum of a row, by one block, a quad for each thread at a time. The reach of each thread's
// sum doubles at every round, which reads one half of shared memory and writes the other.
const index start = index(block) * width;
float earlier = 0, latest = 0;
for (index first = 0; first < width; first += 4 * THREADS) {
    const index at = first + 4 * thread;
    vec4 own = at < width ? read_loose_f32(x, start + at, int(min(width - at, 4))) : vec4(0);
    EACH(i, 3) own[i + 1] += own[i];
    float sum = own.w;
    int side = 0;
    EACH(level, int(log2(float(THREADS)) + 1.5)) {
        const int reach = 1 << level;
        side = THREADS - side;
        share(side + thread, sum);
        barrier();
        if (thread >= reach) sum += shared_float(side + thread - reach);
    }
    precise const float before = latest + (thread > 0 ? shared_float(side + thread - 1) : 0.0);
    precise const vec4 sums = earlier + (before + own);
    EACH(i, 4) if (at + i < width) write_f32(result, start + at + i, sums[i]);
    latest += shared_float(side + THREADS - 1);
    compensate(earlier, latest);
    barrier();
}
