// How 256 values of a warp's 16 rows lie in a stage of shared memory, as weight_streams.cuh declares it.
template <> struct Staged<$name> {
    static constexpr int BYTES = $nbytes;
    $arrays

    template <class Stream> static DEVICE void copy(const Stream& stream, unsigned char* stage, int iteration) {
        $copies
    }

    template <class Stream>
    static DEVICE void read(word* raw, const Stream& stream, unsigned char* stage, int iteration, int row, word staged_group) {
        const word group = staged_group % $name::GROUPS;
        $reads
    }
};
