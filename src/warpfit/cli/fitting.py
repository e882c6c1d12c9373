"""What the commands that fit a decomposition share."""

from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

from typer import Argument, Option

import warpfit as wf

File = Annotated[Path, Argument(help="A .npy, .npz, .tns or .mtx file.", metavar="FILE")]
Output = Annotated[Path, Option("--output", "-o", help="The model file to write.")]
Key = Annotated[str | None, Option(help="Which array of a .npz file.")]
Mask = Annotated[
    str | None, Option(help="A file of its own, 0 in missing cells; or, for cp, stored.")
]
Nonnegative = Annotated[bool, Option("--nonnegative", help="Keep the model non-negative.")]
Init = Annotated[str, Option(help="The first start: svd, random or a model file.")]
MaxIter = Annotated[int, Option(min=1, help="The most sweeps.")]
Tol = Annotated[float, Option(help="Stop when a sweep gains less than this share.")]
Seed = Annotated[int | None, Option(min=0, help="Makes random starts repeatable.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str | None, Option(help="float32 or float64.")]
Precision = Annotated[str, Option(help="highest, high or fast.")]
MaxMemory = Annotated[str | None, Option(help="The most to allocate, such as 4GB.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only warnings and errors.")]


def check_model_destination(output: Path, *inputs: Path) -> None:
    from warpfit.data.files import check_destination

    check_destination(output, *inputs)
    if output.suffix.lower() in (".npy", ".npz"):
        raise ValueError(
            f"a model is not a NumPy file. Use -o {output.with_suffix('.safetensors')}"
        )


def read_inputs(file: Path, key: str | None, mask: str | None, init: str, output: Path) -> Any:
    """The arguments `x`, `mask` and `init`. It checks the output first, so that no work is lost."""
    mask_file = None if mask in (None, "stored") else Path(str(mask))
    check_model_destination(output, file, mask_file or file)
    if init not in ("svd", "random") and not Path(init).exists():
        raise ValueError(f"--init must be svd, random or a model file, not {init!r}")
    return {
        "x": wf.read(file, key=key),
        "mask": wf.read(mask_file) if mask_file else mask,
        "init": init if init in ("svd", "random") else wf.load(init),
    }


def fit_and_save(
    fit: Callable[..., Any], output: Path, *, device: str, quiet: bool = False, **arguments: Any
) -> Any:
    from warpfit.runtime.device import choose_device

    chosen = choose_device(device)
    began = perf_counter()
    model = fit(device=chosen, progress=False if quiet else None, **arguments)
    seconds = perf_counter() - began
    wf.save(model, output)
    if not quiet:
        kind, shape = type(model).__name__.removesuffix("Model"), " x ".join(map(str, model.shape))
        ending = "converged" if model.converged else "stopped"
        print(f"{kind} of rank {model.rank} of a {shape} tensor, {model[0].dtype} on {chosen}")
        print(f"relative error {model.rel_error:.6g}")
        print(f"{ending} after {model.n_iter} sweeps in {seconds:.2f} s")
        print(f"wrote {output}")
    return model
