// The parts of a matmul program. Rows vary fastest, so that blocks which share weights run together.
const int tile = int(uint(block) / uint(rows));
const index row = block - tile * rows;
$parts
