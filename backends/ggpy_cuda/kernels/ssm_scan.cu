// The selective scan. LANES threads hold one row of one head's state, and walk its tokens.
constexpr int WIDTH = $width, LANES = $lanes, OWN = ceil_div(WIDTH, LANES);
const index thread_group = (index)blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
const bool live = thread_group < sequences * pitch && thread_group % pitch < heads * size;
const index own = min(thread_group % pitch, heads * size - 1), lane = threadIdx.x % LANES;
const index channel = own % size, head = own / size, sequence = min(thread_group / pitch, sequences - 1);
pdl_wait();
const index slot = min(max((index)$slot, (index)0), pool - 1);
const index start = $start, count = $count, length = $length;
float* const memory = state + ((slot * heads + head) * size + channel) * WIDTH;
float row[OWN], rates[OWN];
EACH(i, OWN) {
    const index at = min(i * LANES + lane, (index)WIDTH - 1);
    row[i] = memory[at];
    rates[i] = A[decays == 1 ? head : head * WIDTH + at];
}
for (index token = 0; token < count; ++token) {
    const index position = start + token, place = (position * heads + head) * size + channel;
    const index shared_row = (position * groups + head / (heads / groups)) * WIDTH;
    const float raw = dt[position * heads + head], duration = fmaxf(raw, 0.0f) + log1pf(expf(-fabsf(raw)));
    float sum = 0;
    EACH(i, OWN) if (token < length && i * LANES + lane < WIDTH) {
        row[i] = row[i] * expf(duration * rates[i]) + duration * x[place] * B[shared_row + i * LANES + lane];
        sum += row[i] * C[shared_row + i * LANES + lane];
    }
    sum = reduce<Sum, LANES>(sum);
    if (live && lane == 0) out[place] = sum;
}
EACH(i, OWN) if (live && i * LANES + lane < WIDTH) memory[i * LANES + lane] = row[i];
