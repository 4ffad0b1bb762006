// TOP_K of one row, and the row program that reads its ids, which one warp is enough for.
constexpr int WIDTH = $width, PADDED = $padded, KEPT = $kept;
const index row = blockIdx.x;
const float* const x = (const float*)x_address + (int64)row * WIDTH;
Key* const keys = (Key*)shared;
pdl_wait();
for (int at = threadIdx.x; at < PADDED; at += THREADS) keys[at] = at < WIDTH ? key_of(x[at], at, true) : LAST_KEY;
sort_keys(keys, PADDED);
if (threadIdx.x < KEPT) ((int*)ids_address)[(int64)row * KEPT + threadIdx.x] = (word)keys[threadIdx.x];
__syncthreads();
if (threadIdx.x >= 32) return;
const bool live = true;
$body
