// Sorts the rows of a MUL_MAT_ID by expert, in one block, and divides each expert's rows into tiles. It
// writes the sorted rows; each row's place; and a start and a count for each tile, where spare tiles are empty.
// A place is 8 times the sorted position, plus the position of the expert's first row modulo 8. The order
// varies from run to run, but no result depends on it.
constexpr word CHOSEN = $chosen;
int* const order = (int*)scratch + COUNTERS;
int* const places = order + rows;
int* const of_tile = places + rows;
int* const of_expert = (int*)shared;  // its count, and later its next place
__shared__ int rows_taken, tiles_taken;
const auto each_row = [&](auto use) {
    for (word first = threadIdx.x; first < rows; first += 8 * THREADS) {
        int own[8];  // loaded together, so that the loads overlap
        EACH(i, 8) if (const word row = first + i * THREADS; row < rows) own[i] = ids[row / CHOSEN * ids_stride0 + row % CHOSEN * ids_stride1];
        EACH(i, 8) if (const word row = first + i * THREADS; row < rows) use(row, of_expert + min(max(own[i], 0), (int)experts - 1));
    }
};
for (int at = threadIdx.x; at < experts; at += THREADS) of_expert[at] = 0;
if (threadIdx.x == 0) rows_taken = tiles_taken = 0;
pdl_wait();
for (int at = threadIdx.x; at < 2 * tiles; at += THREADS) of_tile[at] = 0;
__syncthreads();
each_row([&](int, int* own) { atomicAdd(own, 1); });
__syncthreads();
for (int at = threadIdx.x; at < experts; at += THREADS) {
    const int count = of_expert[at], first = atomicAdd(&rows_taken, count);
    of_expert[at] = 8 * first + first % 8;
    int tile = atomicAdd(&tiles_taken, ceil_div(count, tile_rows));
    for (int done = 0; done < count; done += tile_rows, ++tile) {
        of_tile[2 * tile] = first + done;
        of_tile[2 * tile + 1] = min(count - done, (int)tile_rows);
    }
}
__syncthreads();
each_row([&](int row, int* own) { order[(places[row] = atomicAdd(own, 8)) / 8] = row; });
