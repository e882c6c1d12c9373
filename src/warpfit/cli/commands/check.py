import io

from warpfit.cli import options


def _print_row(kernel: str, job: str, single: str, double: str) -> None:
    """In Markdown, which reads as well in a terminal as in a bug report."""
    print(f"| {kernel:<15} | {job:<35} | {single:<8} | {double:<8} |", flush=True)


def check(device: options.Device = "auto") -> None:
    """Compare each kernel with its reference on this machine, and print a table of the errors."""
    from warpfit.cli.machine import print_machine
    from warpfit.ops.dispatch import KERNELS, obstacle
    from warpfit.runtime.device import KERNEL_DTYPES, choose_device, platform_of
    from warpfit.runtime.notice import shown_on
    from warpfit.trials import try_kernel

    print_machine(chosen := choose_device(device))
    print("\nThe largest relative error of each kernel. A first run compiles them.\n")
    _print_row("kernel", "job", "float32", "float64")
    _print_row(*("-" * width for width in (15, 35, 8, 8)))
    failures, unused, tried = [], dict[str, list[str]](), 0
    for name, kernel in KERNELS.items():
        why = "" if kernel.loop and platform_of(chosen).spec is None else obstacle(name, chosen)
        if why:
            unused.setdefault(why, []).append(name)
            continue
        with shown_on(io.StringIO()):  # the notice of compiling would break the table
            outcomes = {dtype: try_kernel(name, chosen, dtype) for dtype in kernel.dtypes}
        cells = {t: "FAILED" if o.failure else f"{o.error:.0e}" for t, o in outcomes.items()}
        _print_row(name, kernel.job, *(cells.get(dtype, "") for dtype in KERNEL_DTYPES))
        failures += [f"{name}, {t}: {o.failure}" for t, o in outcomes.items() if o.failure]
        tried += len(outcomes)
    for why, names in unused.items():
        print(f"\nNot used here, since each {why}: {', '.join(names)}.")
    print("", *failures, f"{tried - len(failures)} of {tried} checks passed.", sep="\n")
    if failures:
        raise ValueError("some kernels failed. Please report that, with the text above")
