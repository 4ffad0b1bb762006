// The records of a ragged batch's chunks, numbered as `ggpy.codegen.gpu.recurrence` describes.
const int FEWEST = $fewest;

index records_before(index sequence, index token) { return token / CHUNK + min(sequence, token / FEWEST); }
index first_record(address offsets, index sequence, index total) { return records_before(sequence, first_token(offsets, sequence, total)); }
int chunks_of(index tokens) { return tokens < FEWEST ? 0 : int(CEIL_DIV(tokens, CHUNK)); }

// The last sequence whose records do not start after this one, or else the first.
index sequence_of(address offsets, index sequences, index total, index record) {
    index sequence = 0;
    for (index left = sequences; left > 1; left -= left / 2) {
        if (first_record(offsets, sequence + left / 2, total) <= record) sequence += left / 2;
    }
    return sequence;
}
