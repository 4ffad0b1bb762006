// Cooperative matrices of 16 x 16. Their layout among threads is opaque, so they are loaded from shared
// memory and stored back there. A line of operands is 64 values of f16, and padding.
#define Left coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, 16, 16, gl_MatrixUseAccumulator>

#define NO_SUMS Sums(0.0)
#define LOAD_ROWS(matrix, quad) coopMatLoad(matrix, quads, quad, 9, gl_CooperativeMatrixLayoutRowMajor)
#define LOAD_COLUMNS(matrix, quad) coopMatLoad(matrix, quads, quad, 9, gl_CooperativeMatrixLayoutColumnMajor)
#define MULTIPLY_ADD coopMatMulAdd
#define STORE_ROWS(matrix, quad, pitch) coopMatStore(matrix, quads, quad, pitch, gl_CooperativeMatrixLayoutRowMajor)
