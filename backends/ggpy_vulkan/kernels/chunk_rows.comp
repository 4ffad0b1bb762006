// The row program before or after a chunked recurrence: a block for each chunk of each head, and eight
// threads for each token, which hold vectors of four keys.
const int LANES = 8, VECS = PADDED / 32, HELD = 4 * VECS;
const int chunks = int(CEIL_DIV(period, CHUNK)), head = block % HEADS;
const int sequence = block / HEADS / chunks, chunk = block / HEADS % chunks;
const int own_token = thread / LANES, first = thread % LANES * 4;
const index token = index(chunk) * CHUNK + own_token;
const bool live = own_token < CHUNK && token < period;
const index row = (sequence * period + min(token, period - 1)) * HEADS + head;
const address record = scratch + address((sequence * HEADS + head) * chunks + chunk) * RECORD_BYTES;
$ready
const index tokens_seen = $length;
const bool real = live && token < tokens_seen;
$body
