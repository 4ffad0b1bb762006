// One part of a matmul program, for ROWS rows: this block computes COLUMNS results of each.
// Every block computes the prologue again, which is quicker than waiting for a kernel that does.
constexpr int COLUMNS = $columns, ROWS = $rows;
const index first_column = (block - $first_block) * COLUMNS;
const bool live = threadIdx.x < COLUMNS * (ROWS > 1 ? rows : 1);
const bool is_late = blockIdx.x >= $first_wave;  // such a block starts after the previous kernel has ended
$matmuls
Signal::prepare();
$early
#if $routed
// The next kernel starts only once the ids are settled. If it has the same ids, as `down` has after `up`, it can then
// prefetch its experts while this one runs.
if (ids_are_settled) __threadfence();
else pdl_wait();
$late
pdl_wait();
Signal::give();
pdl_launch_dependents();
#else
pdl_wait();
Signal::give();
$late
#endif
$ready
$prologues
__syncthreads();
$resume
$multiply
__syncthreads();
$epilogue
