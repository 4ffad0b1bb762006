// The running sum of a row, by one block, THREADS values at a time.
__shared__ float of_warp[THREADS / 32];
const index start = blockIdx.x * width;
pdl_wait();
double carried = 0;  // in f32 it would drift over a long row
for (index first = 0; first < width; first += THREADS) {
    const index at = first + threadIdx.x;
    float sum = at < width ? x[start + at] : 0.0f;
    EACH(power, 5) {
        const float earlier = __shfl_up_sync(~0u, sum, 1 << power);
        if (threadIdx.x % 32 >= 1 << power) sum += earlier;
    }
    if (threadIdx.x % 32 == 31) of_warp[threadIdx.x / 32] = sum;
    __syncthreads();
    EACH(warp, THREADS / 32) {
        if (warp == threadIdx.x / 32 && at < width) out[start + at] = carried + sum;
        carried += of_warp[warp];
    }
    __syncthreads();
}
