// Sorts the rows of a MUL_MAT_ID by expert, in one block, and divides each expert's rows into tiles. It
// writes the sorted rows, and then a start and a count for each tile; spare tiles are empty. The order varies
// from run to run, but no result depends on it.
int* const order = (int*)scratch + COUNTERS;
int* const of_tile = order + rows;
int* const of_expert = (int*)shared;  // its count, and later its next place
__shared__ int rows_taken, tiles_taken;
const auto expert = [&](int row) {
    return min(max(ids[row / (int)chosen * ids_stride0 + row % (int)chosen * ids_stride1], 0), (int)experts - 1);
};
for (int at = threadIdx.x; at < experts; at += THREADS) of_expert[at] = 0;
if (threadIdx.x == 0) rows_taken = tiles_taken = 0;
pdl_wait();
for (int at = threadIdx.x; at < 2 * tiles; at += THREADS) of_tile[at] = 0;
__syncthreads();
for (int row = threadIdx.x; row < rows; row += THREADS) atomicAdd(of_expert + expert(row), 1);
__syncthreads();
for (int at = threadIdx.x; at < experts; at += THREADS) {
    const int count = of_expert[at], first = of_expert[at] = atomicAdd(&rows_taken, count);
    int tile = atomicAdd(&tiles_taken, ceil_div(count, tile_rows));
    for (int done = 0; done < count; done += tile_rows, ++tile) {
        of_tile[2 * tile] = first + done;
        of_tile[2 * tile + 1] = min(count - done, (int)tile_rows);
    }
}
__syncthreads();
for (int row = threadIdx.x; row < rows; row += THREADS) order[atomicAdd(of_expert + expert(row), 1)] = row;
