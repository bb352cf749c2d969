"""CPU kernels: loops that LLVM vectorises, and BLAS for matrix products. Outputs arrive allocated and contiguous."""
