from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

from typer import Argument, Option

import warpfit as wf


def cp(
    file: Annotated[Path, Argument(help="A .npy or .npz file.", metavar="FILE")],
    rank: Annotated[int, Option("--rank", "-r", min=1, help="The number of components.")],
    output: Annotated[Path, Option("--output", "-o", help="The model file to write.")],
    key: Annotated[str | None, Option(help="Which array of a .npz file.")] = None,
    n_init: Annotated[int, Option(min=1, help="Starts to fit; the best is kept.")] = 1,
    init: Annotated[str, Option(help="The first start: svd, random or a model file.")] = "svd",
    max_iter: Annotated[int, Option(min=1, help="The most sweeps.")] = 1000,
    tol: Annotated[float, Option(help="Stop when a sweep gains less than this share.")] = 1e-6,
    ridge: Annotated[float, Option(help="A penalty on the squared weights.")] = 0,
    seed: Annotated[int | None, Option(min=0, help="Makes random starts repeatable.")] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str | None, Option(help="float32 or float64.")] = None,
    precision: Annotated[str, Option(help="highest, high or fast.")] = "highest",
    max_memory: Annotated[str | None, Option(help="The most to allocate, such as 4GB.")] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only warnings and errors.")] = False,
) -> None:
    """Fit a CP decomposition to the tensor in FILE, and save the model."""
    from warpfit.data.files import check_destination

    check_destination(output, file)  # before the fit, so that no work is lost
    if output.suffix.lower() in (".npy", ".npz"):
        raise ValueError(
            f"a model is not a NumPy file. Use -o {output.with_suffix('.safetensors')}"
        )
    if init not in ("svd", "random") and not Path(init).exists():
        raise ValueError(f"--init must be svd, random or a model file, not {init!r}")
    fit_and_save(
        wf.read(file, key=key),
        rank,
        output,
        quiet=quiet,
        n_init=n_init,
        init=init if init in ("svd", "random") else wf.load(init),
        max_iter=max_iter,
        tol=tol,
        ridge=ridge,
        random_state=seed,
        device=device,
        dtype=dtype,
        precision=precision,
        max_memory=max_memory,
    )


def fit_and_save(
    x: Any, rank: int, output: Path, *, device: str, quiet: bool = False, **options: Any
) -> "wf.CPModel":
    from warpfit.runtime.device import choose_device

    chosen, fit = choose_device(device), wf.cp
    began = perf_counter()
    model = fit(x, rank, device=chosen, progress=False if quiet else None, **options)
    seconds = perf_counter() - began
    wf.save(model, output)
    if not quiet:
        shape = " x ".join(map(str, model.shape))
        ending = "converged" if model.converged else "stopped"
        print(f"CP of rank {rank} of a {shape} tensor, {model.weights.dtype} on {chosen}")
        print(f"relative error {model.rel_error:.6g}")
        print(f"{ending} after {model.n_iter} sweeps in {seconds:.2f} s")
        print(f"wrote {output}")
    return model
