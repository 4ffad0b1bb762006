// The prologues of a matmul program, one for each blockIdx.y. They also reset the tiles' counters.
$prologues
if (blockIdx.x == 0 && blockIdx.y == 0) { EACH(i, COUNTERS / THREADS) ((int*)scratch)[i * THREADS + threadIdx.x] = 0; }
