"""The ops of a mixture-of-experts layer: its router, its grouped GEMM and the whole."""
