// The selective scan. LANES threads hold one row of one head's state, and walk its tokens.
const int WIDTH = $width, LANES = $lanes, OWN = CEIL_DIV(WIDTH, LANES);
const index thread_group = index(block) * (THREADS / LANES) + thread / LANES, own = min(thread_group % pitch, heads * size - 1);
const bool live = thread_group < sequences * pitch && thread_group % pitch < heads * size;
const index channel = own % size, head = own / size, sequence = min(thread_group / pitch, sequences - 1);
const index slot = clamp(index($slot), index(0), pool - 1), start = $start, count = $count, tokens_seen = $length;
const index memory = ((slot * heads + head) * size + channel) * WIDTH;
const int lane = thread % LANES;
float row[OWN], rates[OWN];
EACH(i, OWN) {
    const int at = min(i * LANES + lane, WIDTH - 1);
    row[i] = read_again(state, memory + at);
    rates[i] = read_f32(A, decays == 1 ? head : head * WIDTH + at);
}
for (index token = 0; token < count; ++token) {
    const index moment = start + token, place = (moment * heads + head) * size + channel;
    const index line = (moment * groups + head / (heads / groups)) * WIDTH + lane;
    const float duration = softplus(read_f32(dt, moment * heads + head)), given = duration * read_f32(x, place);
    float sum = 0;
    EACH(i, OWN) if (token < tokens_seen && i * LANES + lane < WIDTH) {
        row[i] = row[i] * exp_f32(duration * rates[i]) + given * read_f32(B, line + i * LANES);
        sum += row[i] * read_f32(C, line + i * LANES);
    }
    sum = $total;
    if (live && lane == 0) write_f32(result, place, sum);
    if (LANES > SUBGROUP) barrier();
}
EACH(i, OWN) if (live && i * LANES + lane < WIDTH) write_f32(state, memory + i * LANES + lane, row[i]);
