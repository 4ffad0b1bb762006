// TOP_K of one row, and the row program that reads its ids, in one warp. Each round picks the best key that is left.
constexpr int WIDTH = $width, KEPT = $kept, OWN = ceil_div(WIDTH, 32);
const index row = blockIdx.x;
const float* const x = (const float*)x_address + (int64)row * WIDTH;
pdl_wait();
Key keys[OWN];
EACH(i, OWN) {
    const word at = 32 * i + threadIdx.x;
    keys[i] = at < WIDTH ? key_of(x[at], at, true) : LAST_KEY;
}
#pragma unroll 1
for (int round = 0; round < KEPT; ++round) {
    Key best = keys[0];
    EACH(i, OWN) best = min(best, keys[i]);
    const word rank = least_in_warp(best >> 32), at = least_in_warp(best >> 32 == rank ? (word)best : ~0u);
    EACH(i, OWN) if (32 * i + threadIdx.x == at) keys[i] = LAST_KEY;
    if (threadIdx.x == 0) ((int*)ids_address)[(int64)row * KEPT + round] = at;
}
__syncwarp();
const bool live = true;
$body
