"""Matmul programs: `launches` picks the matvec kernel for a few rows, or the GEMM for more."""
