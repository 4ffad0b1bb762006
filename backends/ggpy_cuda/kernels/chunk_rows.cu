// The row program before or after a chunked recurrence: a block for each chunk of each head.
typedef $record R;
constexpr int HEADS = $heads;
const word chunks = (period + SIDE - 1) / SIDE, head = blockIdx.x % HEADS;
const word sequence = blockIdx.x / HEADS / chunks, chunk = blockIdx.x / HEADS % chunks;
const index token = (index)chunk * SIDE + Chunk<R>::token(), first = Chunk<R>::key(0);
const bool live = token < period;
const index row = (sequence * period + min(token, period - 1)) * HEADS + head;
float* const record = R::at(scratch, ((int64)sequence * HEADS + head) * chunks + chunk);
$early
pdl_wait();
$ready
const index length = $length;
const bool real = token < length;
$body
