// Where the sequences of a ragged batch lie. They stay within its `total` tokens, whatever the offsets hold.
index first_token(address offsets, index sequence, index total) {
    return clamp(index(read_i32(offsets, sequence)), index(0), total);
}

index token_count(address offsets, index sequence, index total) {
    return max(first_token(offsets, sequence + 1, total) - first_token(offsets, sequence, total), index(0));
}
