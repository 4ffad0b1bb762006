// A block computes ROWS x COLUMNS results, and leaves them in registers for the epilogue.
// Shared memory holds a line of PITCH quads for each row of activations, and then of weights.
const int LANES = $lanes, DOWN = $down, ACROSS = $across, OWN_ROWS = $own_rows, OWN_QUADS = $own_quads;
const int GROUP_ROWS = 16 * OWN_ROWS, GROUP_COLUMNS = LANES * 4 * OWN_QUADS, PITCH = 9;
const int ROWS = DOWN * GROUP_ROWS, COLUMNS = ACROSS * GROUP_COLUMNS;

int group_row() { return thread / (16 * LANES) / ACROSS * GROUP_ROWS; }
int group_column() { return thread / (16 * LANES) % ACROSS * GROUP_COLUMNS; }
int own_row(int r) { return group_row() + r * 16 + thread / LANES % 16; }
int own_column(int quad) { return group_column() + (quad * LANES + thread % LANES) * 4; }

// Indexing by a variable would move the sums out of their registers.
vec4[OWN_QUADS] picked(vec4 sums[OWN_ROWS][OWN_QUADS], int r) {
    vec4 own[OWN_QUADS] = sums[0];
    EACH(other, OWN_ROWS) EACH(c, OWN_QUADS) own[c] = other == r ? sums[other][c] : own[c];
    return own;
}
