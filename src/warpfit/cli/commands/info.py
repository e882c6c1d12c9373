import platform

from warpfit import __version__

_PACKAGES = ("torch", "triton", "cuda-core", "numpy", "scikit-learn")


def _installed(package: str) -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def info() -> None:
    """Show the device, the versions, and each operation's path."""
    import torch

    from warpfit.ops import CPU_PATHS, GPU_PATHS
    from warpfit.runtime.device import choose_device, spec_of
    from warpfit.runtime.host import format_bytes

    device = choose_device("auto")
    if device.type == "cuda":
        found = torch.cuda.get_device_properties(device)
        memory = format_bytes(found.total_memory)
        about = f"{found.name}, {memory}, compute capability {found.major}.{found.minor}"
    else:
        about = f"{torch.get_num_threads()} threads; PyTorch sees no GPU"
    versions = {"warpfit": __version__, "Python": platform.python_version()}
    versions |= {package: _installed(package) for package in _PACKAGES}
    versions["CUDA of torch"] = torch.version.cuda or "none"
    paths = GPU_PATHS if spec_of(device) else dict.fromkeys(GPU_PATHS, f"PyTorch on {device}")
    if device.type == "cpu":
        paths |= CPU_PATHS

    print(f"device: {device} ({about})")
    for title, rows in (("versions", versions), ("operations", paths)):
        print(f"\n{title}:")
        for name, value in rows.items():
            print(f"  {name:<15}{value}")
