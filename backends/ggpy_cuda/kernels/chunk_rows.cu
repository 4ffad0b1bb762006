// The row program before or after a chunked recurrence: a block for each chunk of each head.
typedef $record R;
constexpr int HEADS = $heads;
const word head = blockIdx.x % HEADS, number = blockIdx.x / HEADS;
#if $ragged
if (!$offsets_settled) pdl_wait();
const RaggedChunks<SIDE, $fewest> batch = {$offsets, (index)$sequences, period};
const index sequence = batch.sequence_of(number);
const word chunks = batch.chunks(sequence), chunk = number - batch.first_record(sequence);
if (chunk >= chunks) return pdl_wait();
const index start = first_token($offsets, sequence, period), tokens = token_count($offsets, sequence, period);
#else
const word chunks = (period + SIDE - 1) / SIDE, chunk = number % chunks;
const index start = (index)(number / chunks) * period, tokens = period;
#endif
const index token = (index)chunk * SIDE + Chunk<R>::token(), first = Chunk<R>::key(0);
const bool live = token < tokens;
const index row = (start + min(token, tokens - 1)) * HEADS + head;
float* const record = R::at(scratch, (int64)(number - chunk) * HEADS + head * chunks + chunk);
$early
pdl_wait();
$ready
const index length = $length;
const bool real = token < length;
$body
