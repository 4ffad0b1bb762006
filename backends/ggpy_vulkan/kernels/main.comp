void work(int block) {
$body
}

void main() {
    thread = thread_number();
    work(first_block + int(gl_WorkGroupID.x));
#if $limits_loops
    // Once the driver has cut the loops short, this one too ends after one iteration. It should take two.
    int iterations = 0;
    [[dont_unroll]] while (iterations < 2 + (first_block >> 31)) ++iterations;
    if (iterations < 2) WordOut(alarm).bits = 1;
#endif
}
