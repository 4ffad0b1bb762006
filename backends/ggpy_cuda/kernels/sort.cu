// One part of a row, sorted by one block: in shared memory if it fits, and in scratch memory if not.
// The best few of a long row take several rounds, each of which sorts the winners of the last.
Key* const keys = $in_shared ? (Key*)shared : (Key*)scratch + blockIdx.x * padded;
const index row = blockIdx.x / (word)parts, first = blockIdx.x % (word)parts * padded;
pdl_wait();
for (index at = threadIdx.x; at < padded; at += THREADS) {
    const index column = first + at;
    if (column >= width) keys[at] = LAST_KEY;
    else if ($first_round) keys[at] = key_of(x[row * width + column], column, descending);
    else keys[at] = ((Key*)scratch)[from + row * width + column];
}
sort_keys(keys, padded);
for (index at = threadIdx.x; at < kept; at += THREADS) {
    if ($last_round) out[row * kept + at] = (word)keys[at];
    else ((Key*)scratch)[to + blockIdx.x * kept + at] = keys[at];
}
