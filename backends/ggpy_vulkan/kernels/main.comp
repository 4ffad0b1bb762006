void work(int block) {
$body
}

void main() {
    thread = thread_number();
    work(first_block + int(gl_WorkGroupID.x));
#if $limits_loops
    // Once the driver has cut the loops short, this one too ends after one trip. It should take two.
    int trips = 0;
    [[dont_unroll]] while (trips < 2 + (first_block >> 31)) ++trips;
    if (trips < 2) WordOut(alarm).bits = 1;
#endif
}
