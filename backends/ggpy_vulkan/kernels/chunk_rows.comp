// The row program before or after a chunked recurrence: a block for each chunk of each head, and eight
// threads for each token, which hold vectors of four keys.
const int LANES = 8, VECS = PADDED / 32, HELD = 4 * VECS;
const int head = block % HEADS, number = block / HEADS;
#if $ragged
const index sequence = sequence_of($offsets, $sequences, period, number);
const index start = first_token($offsets, sequence, period), tokens = token_count($offsets, sequence, period);
const int chunks = chunks_of(tokens), chunk = number - int(records_before(sequence, start));
if (chunk < 0 || chunk >= chunks) return;
#else
const int chunks = int(CEIL_DIV(period, CHUNK)), chunk = number % chunks;
const index start = index(number / chunks) * period, tokens = period;
#endif
const int own_token = thread / LANES, first = thread % LANES * 4;
const index token = index(chunk) * CHUNK + own_token;
const bool live = own_token < CHUNK && token < tokens;
const index row = (start + min(token, tokens - 1)) * HEADS + head;
const address record = scratch + address((number - chunk) * HEADS + head * chunks + chunk) * RECORD_BYTES;
$ready
const index tokens_seen = $length;
const bool real = live && token < tokens_seen;
$body
