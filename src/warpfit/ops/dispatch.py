"""Which of our kernels run on a device. An op asks here, and otherwise takes its reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from warpfit.runtime import device as devices
from warpfit.runtime.device import KERNEL_DTYPES, DeviceSpec
from warpfit.runtime.warning import warn


class Kernel(NamedTuple):
    job: str
    # Portable CUDA C++ builds for AMD too. The others need NVIDIA's tensor cores.
    language: Literal["portable", "ptx", "triton"]
    loop: bool = False  # whether a CPU has a compiled loop for it, beside the reference
    dtypes: tuple[torch.dtype, ...] = KERNEL_DTYPES


_WIDE = (torch.float64,)
KERNELS = {
    "spgemm": Kernel("sparse × sparse products", "portable", loop=True),
    "small_gemm": Kernel("batches of small products", "portable", loop=True),
    "elimination": Kernel("small solves and determinants", "portable", loop=True),
    "jacobi": Kernel("small eigenproblems and SVDs", "portable", loop=True),
    "gemv": Kernel("matrix × vector", "portable"),
    "ger": Kernel("the rank-1 update", "portable"),
    "ttm_float32": Kernel("tensor × matrix", "ptx", dtypes=(torch.float32,)),
    "ttm_float64": Kernel("tensor × matrix", "triton", dtypes=_WIDE),
    "ttv": Kernel("tensor × vectors", "triton"),
    "gram": Kernel("Gram matrices of unfoldings", "triton"),
    "residual": Kernel("a model's error", "triton"),
    "tensor_stats": Kernel("the data's norm and range", "triton"),
    "sparse_mttkrp": Kernel("MTTKRP of sparse tensors", "portable", loop=True),
    "als_update": Kernel("CP's least squares", "portable"),
    "long_rows": Kernel("the same for long modes", "triton"),
    "gauss_jordan": Kernel("inverses at high ranks", "portable", dtypes=_WIDE),
    "row_grams": Kernel("normal matrices with missing cells", "ptx", loop=True),
    "row_step": Kernel("solves with missing cells or bounds", "portable"),
    "column_step": Kernel("unimodal, sparse and smooth factors", "portable", loop=True),
    "nnls": Kernel("bounded solves of high rank", "portable", loop=True, dtypes=_WIDE),
    "fold_update": Kernel("solves around held-out cells", "portable", loop=True),
    "ragged": Kernel("PARAFAC2's products by slice", "portable", loop=True),
    "orthonormalise": Kernel("Tucker's QR", "portable", dtypes=_WIDE),
    "subspace_steps": Kernel("small subspace iterations", "portable"),
    "core_step": Kernel("non-negative Tucker cores", "portable", dtypes=_WIDE),
    "nmf_update": Kernel("NMF's updates", "portable", loop=True),
    "beta_divergence": Kernel("NMF's other losses, and Poisson CP", "ptx"),
    "count_step": Kernel("Poisson CP's updates", "portable"),
    "spmm": Kernel("NMF's sparse products", "portable", loop=True),
    "distances": Kernel("k-means, SVM, RBF and SOM", "triton", loop=True),
    "narrow_search": Kernel("the nearest centre in few dimensions", "portable"),
    "sparse_dots": Kernel("distances between sparse samples", "portable", loop=True, dtypes=_WIDE),
    "cluster_sums": Kernel("sums by cluster", "portable", loop=True),
    "smo_sets": Kernel("SVM's working sets", "portable"),
    "smo_gradients": Kernel("SVM's gradients", "triton", loop=True),
    "online_map": Kernel("online SOM", "portable", loop=True),
    "online_layers": Kernel("networks at batch size 1", "portable", loop=True),
    "batch_layers": Kernel("networks in batches", "ptx", loop=True),
    "mbp": Kernel("Multiple Back-Propagation", "ptx"),
    "kron_matmul": Kernel("Tucker layers", "portable"),
    "perturb": Kernel("NES", "triton"),
}

Path = Literal["kernel", "reference"]
_forced: ContextVar[Path | None] = ContextVar("forced", default=None)


@contextmanager
def forcing(path: Path) -> Iterator[None]:
    """Meanwhile, ops take kernels with no trial, or take only their references."""
    token = _forced.set(path)
    try:
        yield
    finally:
        _forced.reset(token)


def obstacle(kernel: str, device: torch.device) -> str:
    """Why a kernel cannot run on a device, or nothing."""
    platform, language = devices.platform_of(device), KERNELS[kernel].language
    if platform.spec is None or platform.obstacle or language == "portable":
        return platform.obstacle
    if not platform.spec.tensor_cores:
        return "needs NVIDIA's tensor cores"
    return devices.triton_obstacle() if language == "triton" else ""


@cache
def _warn_of_triton(cause: str) -> None:
    warn(f"some of warpfit's kernels cannot run, so slower PyTorch code does: this machine {cause}")


@cache
def _passes_trial(kernel: str, device: torch.device, dtype: torch.dtype) -> bool:
    # By name, since the trials stand on the ops, and the ops on this.
    outcome = import_module("warpfit.trials").try_kernel(kernel, device, dtype)
    if outcome.failure:
        warn(
            f"the kernel {kernel} failed its check on this GPU, so slower PyTorch code runs: "
            f"{outcome.failure}. Please report that, with the output of `warpfit check`"
        )
    return not outcome.failure


def spec_on(
    kernel: str, device: torch.device, dtype: torch.dtype | None = None
) -> DeviceSpec | None:
    """The GPU behind `device`, if `kernel` is to run there in `dtype`, or in all of its types."""
    spec, forced = devices.spec_of(device), _forced.get()
    if spec is None or forced == "reference":
        return None
    if obstacle(kernel, device):
        if spec.tensor_cores:
            _warn_of_triton(devices.triton_obstacle())
        return None
    if forced or not spec.gfx:
        return spec
    # No AMD GPU has run the tests, so there a kernel must first agree with its reference.
    dtypes = (dtype,) if dtype else KERNELS[kernel].dtypes
    return spec if all(_passes_trial(kernel, device, each) for each in dtypes) else None


def spec_for(kernel: str, x: Tensor) -> DeviceSpec | None:
    """The same for a kernel that works on `x`, in float32 or float64."""
    return spec_on(kernel, x.device, x.dtype) if x.dtype in KERNEL_DTYPES else None


def runs_loops(device: torch.device) -> bool:
    """Whether an op takes its compiled loop for CPUs."""
    return device.type == "cpu" and _forced.get() != "reference"


def can_capture(device: torch.device) -> bool:
    """Whether steps may be replayed as graphs, which cannot record some of the references."""
    return (
        devices.has_bindings(device)
        and devices.has_graph_pools()
        and spec_on("ttv", device) is not None
    )
