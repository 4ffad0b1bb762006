// Advances the state through the chunks. Its rows are independent, so each thread group takes ROWS of them,
// and each lane holds one key's column. To read the state, a lane applies one probe to PROBES of the keys.
const int THREAD_GROUPS = THREADS / PADDED, ROWS = $own_rows, QUADS = ROWS / 4, BLOCKS_PER_HEAD = CEIL_DIV(SIZE, THREAD_GROUPS * ROWS), SPLITS = PADDED / PROBES;
const int thread_group = thread / PADDED, lane = thread % PADDED;
const int STATE = thread_group * QUADS * (PADDED + 2 * CHUNK), WRITTEN = STATE + QUADS * PADDED, RECALLED = WRITTEN + CHUNK * QUADS;
const int VALUE_LOADS = CEIL_DIV(CHUNK * QUADS, PADDED);
const index head = block / BLOCKS_PER_HEAD;
const int first_value = (block % BLOCKS_PER_HEAD * THREAD_GROUPS + thread_group) * ROWS, probe = lane % PROBES, split = lane / PROBES;
const int tokens_mixed = probe % CHUNK + int(probe < CHUNK ? !LAGGED : !REWRITES);
#if $ragged
// A block takes the sequences whose records start in its share of them.
const index shares = min(min($sequences, period / FEWEST), index($most_shares));
const index portion = CEIL_DIV(records_before($sequences, period), shares), low = head / HEADS * portion;
for (index sequence = sequence_of($offsets, $sequences, period, low - 1); sequence < $sequences; ++sequence) {
    const index number = first_record($offsets, sequence, period), row = sequence * HEADS + head % HEADS;
    const int chunks = chunks_of(token_count($offsets, sequence, period));
    if (number >= low + portion) break;
    if (number < low || chunks == 0) continue;
    $ready
    address record = scratch + address(number * HEADS + head % HEADS * chunks) * RECORD_BYTES;
    $advance
}
#else
const index row = head / HEADS * period * HEADS + head % HEADS;
$ready
const int chunks = int(CEIL_DIV($length, CHUNK));
if (chunks == 0) return;
address record = scratch + address(head * CEIL_DIV(period, CHUNK)) * RECORD_BYTES;
$advance
#endif
