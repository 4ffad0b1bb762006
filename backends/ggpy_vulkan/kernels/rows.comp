// A row program. Each thread group of LANES threads takes one of the TILES parts of a row.
const int LANES = $lanes;
const int TILES = $tiles;
const natural thread_group = natural(block) * (THREADS / LANES) + thread / LANES;
const bool live = index(thread_group / TILES) < rows;
const index row = min(index(thread_group / TILES), rows - 1);
const index first = (index(thread_group % TILES) * LANES + thread % LANES) * $vec;
$body
