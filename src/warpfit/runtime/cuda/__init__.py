"""Compiling and launching CUDA kernels, graph replay, and copies to a GPU."""
