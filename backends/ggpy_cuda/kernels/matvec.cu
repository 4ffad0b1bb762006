// One part of a matmul program, for one row: this block computes COLUMNS of its results.
// Every block computes the prologue again, which is quicker than waiting for a kernel that does.
constexpr int COLUMNS = $columns;
const index first_column = (block - $first_block) * COLUMNS;
const bool live = threadIdx.x < COLUMNS;
$matmuls
Signal::prepare();
$early
pdl_wait();
Signal::give();
$ready
$prologues
__syncthreads();
$multiply
__syncthreads();
$epilogue
