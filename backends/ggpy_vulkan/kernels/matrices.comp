// Cooperative matrices of 16 x 16. A line of shared memory holds 64 values of f16.
#define Activations coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA>
#define Weights coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, 16, 16, gl_MatrixUseAccumulator>

// Which thread holds which sum is the device's secret, so they pass through here.
const int STAGE_PITCH = 20;
shared float stage[DOWN * ACROSS * 16 * STAGE_PITCH];

#define NO_SUMS Sums(0.0)
#define LOAD_ACTIVATIONS(matrix, quad) coopMatLoad(matrix, quads, quad, PITCH, gl_CooperativeMatrixLayoutRowMajor)
#define LOAD_WEIGHTS(matrix, quad) coopMatLoad(matrix, quads, quad, PITCH, gl_CooperativeMatrixLayoutColumnMajor)
#define MULTIPLY_ADD coopMatMulAdd
#define STAGE(matrix, at) coopMatStore(matrix, stage, at, STAGE_PITCH, gl_CooperativeMatrixLayoutRowMajor)
