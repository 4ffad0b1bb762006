"""A GPU's shaders on any device: wide subgroups and cooperative matrices, through shared memory.

All else in a shader stays as that GPU would get it.
"""

from ggpy.codegen.skeletons import kernel_file
from ggpy_vulkan.launch import Card

HOPPER = Card(
    subgroup=32,
    most_threads=1024,
    shared_bytes=48 << 10,
    push_bytes=256,
    processors=132,
    short_stores=True,
    byte_dots=True,
    matrices=True,
    keeps_nan=True,
    software=False,
    limits_loops=False,
)

SHUFFLES = """
shared float offered[THREADS];
float emulated_shuffle(float x, int distance) {
    offered[thread] = x;
    barrier();
    x = offered[thread ^ distance];
    barrier();
    return x;
}
"""

MATRICES = """
const int STAGE_PITCH = 20, HELD = 256 / SUBGROUP;
shared float stage[DOWN * ACROSS * 16 * STAGE_PITCH];
struct Sums { float held[HELD]; };  // element `lane + SUBGROUP * i`
Sums no_sums() { Sums sums; EACH(i, HELD) sums.held[i] = 0; return sums; }
float f16_at(int quad, int line, int k) {
    return unpackHalf2x16(quads[quad + line * PITCH + k / 8][k / 2 % 4])[k % 2];
}
Sums multiply_add(int left, int right, Sums sums) {
    [[dont_unroll]] for (int i = 0; i < HELD; ++i) {
        const int at = thread % SUBGROUP + SUBGROUP * i;
        float sum = 0;
        [[dont_unroll]] for (int k = 0; k < 16; ++k) {
            sum += f16_at(left, at / 16, k) * f16_at(right, at % 16, k);
        }
        EACH(j, HELD) sums.held[j] += i == j ? sum : 0;
    }
    return sums;
}
void store_sums(Sums sums, int start) {
    EACH(i, HELD) {
        const int at = thread % SUBGROUP + SUBGROUP * i;
        stage[start + at / 16 * STAGE_PITCH + at % 16] = sums.held[i];
    }
}
#define Activations int
#define Weights int
#define NO_SUMS no_sums()
#define LOAD_ACTIVATIONS(matrix, quad) matrix = quad
#define LOAD_WEIGHTS(matrix, quad) matrix = quad
#define MULTIPLY_ADD multiply_add
#define STAGE store_sums
"""


def emulated(code):
    swaps = {
        "gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID": "gl_LocalInvocationIndex",
        "subgroupShuffleXor": "emulated_shuffle",
        "int thread;": f"int thread;{SHUFFLES}",
    }
    assert all(real in code.source for real in swaps)
    swaps[kernel_file("ggpy_vulkan", "matrices.comp")] = MATRICES
    source = code.source
    for real, stand_in in swaps.items():
        source = source.replace(real, stand_in)
    return code._replace(source=source)
