from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated

from typer import Option

import warpfit as wf
from warpfit.cli.fitting import fit_and_save

if TYPE_CHECKING:
    import torch

_LARGE_SIZE, _LARGE_RANK, _LARGE_NOISE = 600, 32, 0.1


def demo(
    output: Annotated[Path, Option("--output", "-o", help="The folder to write in.")] = Path(
        "warpfit-demo"
    ),
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Decompose real data; write the model and a figure. On a GPU, time a large tensor too."""
    from sklearn.datasets import load_digits

    from warpfit.runtime.device import choose_device

    chosen = choose_device(device)
    output.mkdir(parents=True, exist_ok=True)
    print("Handwritten digits from scikit-learn (E. Alpaydin and C. Kaynak, UCI), sorted by digit")
    digits = load_digits()
    images = digits.images[digits.target.argsort(kind="stable")]
    model = fit_and_save(
        wf.cp, output / "digits.safetensors", device=device, x=images, rank=6, ridge=1e-3
    )
    model.mode_names = ("image, sorted by digit", "pixel row", "pixel column")
    wf.plot.factors(model).savefig(output / "digits.png", dpi=120)
    print(f"wrote {output / 'digits.png'}")
    if chosen.type == "cuda":
        _time_large_tensor(chosen)


def _time_large_tensor(device: "torch.device") -> None:
    import torch

    from warpfit.ops.reconstruct import reconstruct
    from warpfit.runtime.memory import format_bytes, working_on

    with working_on(device):
        x = reconstruct(list(torch.randn(3, _LARGE_RANK, _LARGE_SIZE, device=device)))
        x.add_(torch.randn_like(x), alpha=_LARGE_NOISE * float(x.std()))
    print(
        f"\nA made-up {_LARGE_SIZE} x {_LARGE_SIZE} x {_LARGE_SIZE} tensor "
        f"({format_bytes(x.nbytes)}) of rank {_LARGE_RANK} plus {_LARGE_NOISE:.0%} noise"
    )
    wf.cp(x, _LARGE_RANK)  # compiles the kernels
    began = perf_counter()
    model = wf.cp(x, _LARGE_RANK)
    print(
        f"relative error {model.rel_error:.4f} after {model.n_iter} sweeps in "
        f"{1000 * (perf_counter() - began):.0f} ms on {torch.cuda.get_device_name(device)}"
    )
