"""All that touches the internals of Numba and LLVM: compilation, SIMD and extended floats."""
