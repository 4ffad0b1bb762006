// RWKV-4's average, a thread for each channel of each sequence. A token loads while the last is used.
const index own = index(block) * THREADS + thread, channel = own % width, sequence = own / width;
if (sequence >= sequences) return;
const index memory = clamp(index($slot), index(0), pool - 1) * 3 * width + channel, count = $count, tokens_seen = $length;
if (count == 0) return;
const index start = $start * width + channel;
const float bonus = read_f32(tf, channel), decay = read_f32(td, channel);
vec2 sums = vec2(read_again(state, memory), read_again(state, memory + width));  // of values and of weights
float peak = read_again(state, memory + 2 * width);
vec2 coming = vec2(read_f32(k, start), read_f32(v, start));
for (index token = 0; token < count; ++token) {
    const float key = coming.x;
    const vec2 given = vec2(coming.y, 1);
    const index next = start + min(token + 1, count - 1) * width;
    coming = vec2(read_f32(k, next), read_f32(v, next));
    float average = 0;
    if (token < tokens_seen) {
        const float old = sums.y == 0 ? $empty : peak, top = max(old, bonus + key);
        const vec2 both = exp_f32(old - top) * sums + exp_f32(bonus + key - top) * given;
        average = divide(both.x, both.y);
        precise const float decayed = old + decay;
        peak = max(decayed, key);
        sums = exp_f32(decayed - peak) * sums + exp_f32(key - peak) * given;
    }
    write_f32(result, start + token * width, average);
}
EACH(i, 3) write_f32(state, memory + i * width, vec3(sums, peak)[i]);
