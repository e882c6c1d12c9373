"""Lock host memory where it lies, so that a GPU reads it with no copy on the host."""

import weakref

import psutil
import torch
from torch import Tensor

from warpfit.runtime.device import has_bindings

_SMALLEST = 32 << 20  # smaller arrays may share their pages with other things


def may_pin(array: Tensor, device: torch.device, *, mapped: bool) -> bool:
    """Only what this process has in RAM already. It may be allowed less than the host has free."""
    if not has_bindings(device) or array.nbytes < _SMALLEST or not array.is_contiguous():
        return False
    own = psutil.Process().memory_info()
    most = min(own.shared, psutil.virtual_memory().available // 2) if mapped else own.rss
    return array.nbytes <= most


def pinned(array: Tensor, device: torch.device, owner: object, *, writable: bool = False) -> bool:
    """Whether it is pinned, or could be. Then it stays so until `owner` is dropped."""
    # Not through PyTorch, which would report a refusal as the error of its next kernel.
    from warpfit.runtime.cuda.nvidia import driver

    success = driver.CUresult.CUDA_SUCCESS

    def unpin() -> None:
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # which also gives this thread a context
            driver.cuMemHostUnregister(array.data_ptr())

    kind = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    ends = (array.data_ptr(), array.data_ptr() + array.nbytes - 1)
    if all(driver.cuPointerGetAttribute(kind, end)[0] == success for end in ends):
        return True
    # Read-only if it can be, so that a map's pages are neither copied nor written back.
    flags = driver.CU_MEMHOSTREGISTER_PORTABLE
    flags |= 0 if writable else driver.CU_MEMHOSTREGISTER_READ_ONLY
    (status,) = driver.cuMemHostRegister(array.data_ptr(), array.nbytes, flags)
    if status != success:
        return False
    weakref.finalize(owner, unpin).atexit = False
    return True
