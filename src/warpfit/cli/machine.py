"""The device and the versions, as `warpfit info` and `warpfit check` begin."""

import platform
from importlib.metadata import PackageNotFoundError, version

import torch

from warpfit import __version__
from warpfit.runtime import device as devices
from warpfit.runtime.host import format_bytes

_PACKAGES = ("torch", "triton", "cuda-core", "numba", "numpy", "scikit-learn")


def _installed(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _described(device: torch.device) -> str:
    if (spec := devices.platform_of(device).spec) is None:
        unseen = "" if torch.cuda.is_available() else "; PyTorch sees no GPU"
        return f"{torch.get_num_threads()} threads{unseen}"
    found = torch.cuda.get_device_properties(device)
    kind = spec.gfx or f"compute capability {spec.capability / 10}"
    return f"{found.name}, {format_bytes(found.total_memory)}, {kind}"


def print_rows(title: str, rows: dict[str, str]) -> None:
    print(f"\n{title}:")
    for name, value in rows.items():
        print(f"  {name:<17}{value}")


def print_machine(device: torch.device) -> None:
    versions = {"warpfit": __version__, "Python": platform.python_version()}
    versions |= {package: _installed(package) for package in _PACKAGES}
    if torch.version.hip:
        versions["HIP of torch"] = torch.version.hip
    else:
        versions["CUDA of torch"] = torch.version.cuda or "none"
    print(f"device: {device} ({_described(device)})")
    print_rows("versions", versions | {"system": platform.platform()})
