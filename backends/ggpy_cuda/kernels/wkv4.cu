// RWKV-4's average. A thread holds one channel of one sequence, and walks its tokens.
constexpr int AHEAD = 8;  // tokens that are loaded together, so that their latencies overlap
const index own = (index)blockIdx.x * blockDim.x + threadIdx.x;
const index channel = own % width, sequence = own / width;
pdl_wait();
if (sequence >= sequences) return;
const index slot = min(max((index)$slot, (index)0), pool - 1), count = $count, length = $length;
float* const memory = state + slot * 3 * width + channel;
float total = memory[0], weight = memory[width], peak = memory[2 * width];
const float bonus = tf[channel], decay = td[channel];
const index start = $start * width + channel;
for (index first = 0; first < count; first += AHEAD) {
    float keys[AHEAD], values[AHEAD];
    EACH(i, AHEAD) {
        const index place = start + min(first + i, count - 1) * width;
        keys[i] = k[place];
        values[i] = v[place];
    }
    EACH(i, AHEAD) if (first + i < count) {
        float result = 0;
        if (first + i < length) {
            const float old = weight == 0 ? $empty : peak, top = fmaxf(old, bonus + keys[i]);
            float kept = expf(old - top), added = expf(bonus + keys[i] - top);
            result = (kept * total + added * values[i]) / (kept * weight + added);
            peak = fmaxf(old + decay, keys[i]);
            kept = expf(old + decay - peak), added = expf(keys[i] - peak);
            total = kept * total + added * values[i];
            weight = kept * weight + added;
        }
        out[start + (first + i) * width] = result;
    }
}
memory[0] = total;
memory[width] = weight;
memory[2 * width] = peak;
