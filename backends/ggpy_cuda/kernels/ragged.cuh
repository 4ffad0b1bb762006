// Where the sequences of a ragged batch lie. They stay within its `total` tokens, whatever the offsets hold.

DEVICE index first_token(const i32* offsets, index sequence, index total) {
    return min(max((index)offsets[sequence], (index)0), total);
}

DEVICE index token_count(const i32* offsets, index sequence, index total) {
    return max(first_token(offsets, sequence + 1, total) - first_token(offsets, sequence, total), (index)0);
}

// The records of chunks, numbered as `ggpy.codegen.gpu.recurrence` describes.
template <int CHUNK, int FEWEST> struct RaggedChunks {
    const i32* offsets;
    index sequences, total;

    DEVICE index records_before(index sequence, index token) const { return token / CHUNK + min(sequence, token / FEWEST); }
    DEVICE index first_record(index sequence) const { return records_before(sequence, first_token(offsets, sequence, total)); }

    DEVICE int chunks(index sequence) const {
        const index tokens = token_count(offsets, sequence, total);
        return tokens < FEWEST ? 0 : (tokens + CHUNK - 1) / CHUNK;
    }

    // The last sequence whose records do not start after this one, or else the first.
    DEVICE index sequence_of(index record) const {
        index sequence = 0;
        for (index left = sequences; left > 1; left -= left / 2) {
            if (first_record(sequence + left / 2) <= record) sequence += left / 2;
        }
        return sequence;
    }
};
