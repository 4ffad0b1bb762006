// Advances the state through the chunks. Its rows are independent, so several blocks share a head.
typedef $record R;
constexpr int HEADS = $heads, ROWS = $value_warps * SIDE, BLOCKS_PER_HEAD = R::PADDED / ROWS;
const index head = blockIdx.x / BLOCKS_PER_HEAD;
Pass<R, $value_warps, $stages, $copies> pass = {int(blockIdx.x % BLOCKS_PER_HEAD * ROWS)};
#if $ragged
// A block takes the sequences whose records start in its share of them.
const RaggedChunks<SIDE, $fewest> batch = {$offsets, (index)$sequences, period};
const index shares = min(min(batch.sequences, period / $fewest), (index)$most_shares);
const index share = (batch.records_before(batch.sequences, period) + shares - 1) / shares, low = head / HEADS * share;
pdl_wait();
pass.prepare();
for (index sequence = batch.sequence_of(low - 1); sequence < batch.sequences; ++sequence) {
    const index record = batch.first_record(sequence), row = sequence * HEADS + head % HEADS;
    const int chunks = batch.chunks(sequence);
    if (record >= low + share) break;
    if (record < low || chunks == 0) continue;
    $ready
    pass.process($state, R::at(scratch, (int64)record * HEADS + head % HEADS * chunks), chunks);
    __syncthreads();
}
#else
const index row = head / HEADS * period * HEADS + head % HEADS;
pdl_wait();
$ready
pass.prepare();
pass.process($state, R::at(scratch, (int64)head * ((period + SIDE - 1) / SIDE)), ($length + SIDE - 1) / SIDE);
#endif
