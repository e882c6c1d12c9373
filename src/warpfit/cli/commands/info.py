def info() -> None:
    """Show the device, the versions, and each operation's path."""
    from warpfit.cli.machine import print_machine, print_rows
    from warpfit.ops import CPU_PATHS, GPU_PATHS
    from warpfit.ops.dispatch import KERNELS, obstacle
    from warpfit.runtime.device import choose_device, is_gpu

    print_machine(device := choose_device("auto"))
    obstacles = {kernel: obstacle(kernel, device) for kernel in KERNELS}
    if not is_gpu(device):
        paths = dict.fromkeys(GPU_PATHS, "PyTorch on cpu") | CPU_PATHS
    elif not any(obstacles.values()):
        paths = GPU_PATHS
    else:
        paths = {
            kernel: f"{KERNELS[kernel].job}: " + (f"PyTorch; the kernel {why}" if why else "kernel")
            for kernel, why in obstacles.items()
        }
    print_rows("operations", paths)
