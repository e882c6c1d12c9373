"""One folder an operation. Ops take and return torch tensors, and trust their caller's checks.

Mode n of a C-ordered tensor is the middle axis of the view `(before, size, after)`, so no op
unfolds anything. Factors are stored a component to a row: `(rank, size)`.

Words that the least-squares ops share:

- A step's *gain* is the fall of the loss. `gradient` is that of half the gain, target − normal·x,
  so it points downhill.
- A *stretched* step is over-relaxed: it is multiplied by a relaxation factor of up to 2.
- A *team* is a group of neighbouring threads that work on one row.

`include/` has the CUDA headers that several ops share, and `tiling.py` the planners' constants.
"""

# What `warpfit info` shows for a GPU that runs our kernels.
GPU_PATHS = {
    "ttm": "tensor cores: CUDA kernel for float32, Triton for float64",
    "mttkrp": "ttm, then a Triton kernel",
    "khatri_rao": "PyTorch broadcasting",
    "cp passes": "as mttkrp, on a dimension tree",
    "cp solves": "fused CUDA kernels in a graph up to rank 128; PyTorch above",
    "missing cells": "CUDA kernels in a graph up to rank 64; ttm and PyTorch above",
    "rank choice": "CUDA kernels in a graph up to rank 64; PyTorch above",
    "sparse mttkrp": "CUDA kernel",
    "nonnegative": "CUDA kernels in a graph: fused up to rank 64, with PyTorch up to 1024",
    "constraints": "CUDA kernels in a graph up to rank 64; the CPU's loop above",
    "poisson cp": "as nmf quotients; a CUDA kernel for sparse data up to rank 64 or 128",
    "parafac2": "ttm, and CUDA kernels in a graph up to rank 32; with PyTorch above",
    "tucker": "ttm on a dimension tree; CUDA kernels for QR and bounds up to rank 64",
    "nmf products": "ttm; a CUDA kernel for sparse data",
    "nmf quotients": "CUDA kernel on tensor cores up to rank 128; PyTorch in patches above",
    "nmf updates": "fused CUDA kernels in a graph up to rank 128, or 64 for cd with NaN",
    "network steps": "persistent CUDA kernels: tensor cores for batches, shared memory at batch 1",
    "mbp epochs": "one persistent CUDA kernel for all the networks",
    "tucker layers": "CUDA kernel for two modes a side, with no gradient; else PyTorch",
    "nes": "Triton kernels that draw their own noise, in graphs, for stacks; else vmap",
    "distances": "Triton kernels on tensor cores, for k-means, SVM, RBF and SOM",
    "sparse distances": "CUDA kernels for the dot products; PyTorch for the rest",
    "cluster sums": "CUDA kernel, for the samples that have moved",
    "smo": "CUDA kernel, a block for each pair of classes and each fold",
    "online som": "one persistent CUDA kernel",
    "batched_gemm": "CUDA kernel up to 32 x 32 x 32; cuBLAS above, and for large float64",
    "linalg": "CUDA kernels up to 32 x 32; PyTorch above, and for complex eigh and svd",
    "gemv": "CUDA kernel",
    "ger": "CUDA kernel",
    "spgemm": "CUDA kernels: merges, sorts, hash tables and bitmaps, by the size of a row",
    "spgemm masks": "CUDA kernel, which also serves gradients, blocks and a few heavy rows",
    "gram": "Triton kernel on tensor cores",
    "residual": "Triton kernel on tensor cores, in float64",
}
# The same for a CPU, where it is not plain PyTorch.
CPU_PATHS = {
    "batched_gemm": "compiled loop for large real batches up to 32 x 32 x 32; else PyTorch",
    "linalg": "compiled loops on threads for batches up to 32 x 32; else PyTorch",
    "cp solves": "whole sweeps in a compiled loop for small fits, a thread a start; else PyTorch",
    "missing cells": "compiled loop for small fits and thin masks; else PyTorch",
    "rank choice": "compiled loop on threads",
    "constraints": "compiled loop, a thread a start",
    "poisson cp": "PyTorch in patches; a compiled loop on threads for sparse data",
    "parafac2": "PyTorch, and compiled loops on threads for the slices",
    "tucker": "whole sweeps in a compiled loop for small dense fits; else PyTorch",
    "sparse mttkrp": "compiled loop on threads",
    "nonnegative": "compiled loop on threads",
    "nmf products": "PyTorch; a compiled loop for sparse data",
    "nmf updates": "compiled loop on threads for cd; else PyTorch",
    "distances": "compiled loops on threads; PyTorch for predictions from kernels",
    "sparse distances": "compiled loops on threads for the dot products; PyTorch for the rest",
    "cluster sums": "compiled loop, for the samples that have moved",
    "smo": "compiled loops on threads",
    "online som": "compiled loop",
    "spgemm": "compiled loops on threads",
}
