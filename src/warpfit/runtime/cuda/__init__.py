"""Compiling and launching CUDA and HIP kernels, graph replay, and copies to a GPU."""
