// A row program. Each team of LANES threads takes one of the TILES parts of a row.
const int LANES = $lanes, TILES = $tiles;
const natural team = natural(block) * (THREADS / LANES) + thread / LANES;
const bool live = index(team / TILES) < rows;
const index row = min(index(team / TILES), rows - 1);
const index first = (index(team % TILES) * LANES + thread % LANES) * $run;
$body
