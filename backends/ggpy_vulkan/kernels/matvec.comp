// One part of a matmul program, for one row: this block computes $columns of its results.
const index first_column = index(tile - $first_tile) * $columns;
const bool live = thread < $columns;
$starts
$prologues
$multiply
barrier();
$epilogue
