// A copy, sixteen bytes for each thread. Sizes are even.
const index at = (index(block) * THREADS + thread) * 16;
if (at + 16 <= nbytes) {
    QuadOut(destination + address(at)).bits = Quad(source + address(at)).bits;
} else {
    for (index rest = at; rest < nbytes; rest += 2) {
        write_short(destination + address(rest), read_bits(source + address(rest), 16));
    }
}
