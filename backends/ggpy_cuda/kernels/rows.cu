// A row program. Each team of LANES threads takes one of the TILES parts of a row.
constexpr int LANES = $lanes, TILES = $tiles;
const index team = (index)blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
const bool live = team / TILES < rows;
const index row = min(team / TILES, rows - 1);
const index first = team % TILES * $tile_width + threadIdx.x % LANES * $run;
$early
wait_for_earlier_steps();
$body
