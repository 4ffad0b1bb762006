// A row program. Each thread group of LANES threads takes one of the TILES parts of a row.
constexpr int LANES = $lanes;
const int TILES = $tiles;
const index thread_group = (index)blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
const bool live = thread_group / TILES < rows;
const index row = min(thread_group / TILES, rows - 1);
const index first = thread_group % TILES * $tile_width + $lane * $vec;
$early
pdl_wait();
$body
