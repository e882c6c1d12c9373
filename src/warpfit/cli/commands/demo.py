import sys
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

from typer import Option

import warpfit as wf
from warpfit.cli import options
from warpfit.cli.commands.decompose import fit_decomposition

if TYPE_CHECKING:
    import torch

_FOLDER = Path("warpfit-demo")
_LARGE_SIZE, _LARGE_RANK, _LARGE_NOISE = 600, 32, 0.1


def demo(
    output: Annotated[Path, Option("--output", "-o", help="The folder to write in.")] = _FOLDER,
    device: options.Device = "auto",
) -> None:
    """Decompose real data, and write a model, a figure and a report. A GPU is timed first."""
    import numpy as np
    from sklearn.datasets import load_digits

    from warpfit.cli.outputs import Outputs, recording_warnings
    from warpfit.data.inputs.wrappers import Labelled
    from warpfit.runtime.device import choose_device, is_gpu
    from warpfit.runtime.notice import shown_on

    chosen = choose_device(device)
    output.mkdir(parents=True, exist_ok=True)
    outputs = Outputs(output / "digits.safetensors", report=output / "report.html")
    outputs.check(others=(figure := output / "digits.png",))
    if is_gpu(chosen):
        with shown_on(sys.stdout):
            _time_large_tensor(chosen)
    source = "Handwritten digits from scikit-learn (E. Alpaydin and C. Kaynak, UCI)"
    print(source)
    digits = load_digits()
    order = digits.target.argsort(kind="stable")
    labels = np.array([f"{digits.target[i]} (no. {i})" for i in order]), None, None
    data = Labelled(digits.images[order], ("image", "pixel row", "pixel column"), labels)
    settings = {"rank": 6, "n_init": 8, "nonnegative": True, "random_state": 0}
    with shown_on(sys.stdout), recording_warnings() as warned:
        result = fit_decomposition(source, data, "cp", warned, device=device, **settings)
    outputs.write(
        result, {figure: lambda path: wf.plot.factors(result.model).savefig(path, dpi=120)}
    )


def _time_large_tensor(device: "torch.device") -> None:
    import torch

    from warpfit.ops.reconstruct import reconstruct
    from warpfit.runtime.host import format_bytes
    from warpfit.runtime.memory import working_on

    normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    with working_on(device):
        x = reconstruct(list(normal((3, _LARGE_RANK, _LARGE_SIZE))))
        x.add_(normal(x.shape), alpha=_LARGE_NOISE * float(x.std()))
    print(
        f"A made-up {_LARGE_SIZE} x {_LARGE_SIZE} x {_LARGE_SIZE} tensor "
        f"({format_bytes(x.nbytes)}) of rank {_LARGE_RANK} plus {_LARGE_NOISE:.0%} noise"
    )
    wf.cp(x, _LARGE_RANK)  # compiles the kernels
    began = perf_counter()
    model = wf.cp(x, _LARGE_RANK)
    print(
        f"relative error {model.rel_error:.4f} after {model.n_iter} sweeps in "
        f"{1000 * (perf_counter() - began):.0f} ms on {torch.cuda.get_device_name(device)}\n"
    )
