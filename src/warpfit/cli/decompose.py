from typing import Annotated

from typer import Option

import warpfit as wf
from warpfit.cli import fitting
from warpfit.cli.fitting import fit_and_save, read_inputs


def cp(
    file: fitting.File,
    rank: Annotated[int, Option("--rank", "-r", min=1, help="The number of components.")],
    output: fitting.Output,
    n_init: Annotated[int, Option(min=1, help="Starts to fit; the best is kept.")] = 1,
    ridge: Annotated[float, Option(help="A penalty on the squared weights.")] = 0,
    key: fitting.Key = None,
    mask: fitting.Mask = None,
    nonnegative: fitting.Nonnegative = False,
    init: fitting.Init = "svd",
    max_iter: fitting.MaxIter = 1000,
    tol: fitting.Tol = 1e-6,
    seed: fitting.Seed = None,
    device: fitting.Device = "auto",
    dtype: fitting.Dtype = None,
    precision: fitting.Precision = "highest",
    max_memory: fitting.MaxMemory = None,
    quiet: fitting.Quiet = False,
) -> None:
    """Fit a CP decomposition to the tensor in FILE, and save the model."""
    arguments = read_inputs(file, key, mask, init, output)
    arguments.update(rank=rank, n_init=n_init, ridge=ridge, nonnegative=nonnegative)
    arguments.update(max_iter=max_iter, tol=tol, random_state=seed, max_memory=max_memory)
    fit_and_save(
        wf.cp, output, device=device, dtype=dtype, precision=precision, quiet=quiet, **arguments
    )


def _ranks(text: str) -> int | list[int | None]:
    try:
        ranks = [None if word.strip().lower() == "none" else int(word) for word in text.split(",")]
    except ValueError:
        raise ValueError(f"--rank must be like 10 or 20,20,none, not {text!r}") from None
    return ranks if ranks[1:] or ranks[0] is None else ranks[0]


def tucker(
    file: fitting.File,
    output: fitting.Output,
    rank: Annotated[
        str | None, Option("--rank", "-r", help="One rank, or one for each mode: 20,20,none.")
    ] = None,
    rel_error: Annotated[float | None, Option(help="Choose ranks that keep this error.")] = None,
    key: fitting.Key = None,
    mask: fitting.Mask = None,
    nonnegative: fitting.Nonnegative = False,
    init: fitting.Init = "svd",
    max_iter: fitting.MaxIter = 1000,
    tol: fitting.Tol = 1e-6,
    seed: fitting.Seed = None,
    device: fitting.Device = "auto",
    dtype: fitting.Dtype = None,
    precision: fitting.Precision = "highest",
    max_memory: fitting.MaxMemory = None,
    quiet: fitting.Quiet = False,
) -> None:
    """Fit a Tucker decomposition to the tensor in FILE, and save the model."""
    if (rank is None) == (rel_error is None):
        raise ValueError("give either --rank or --rel-error")
    ranks = None if rank is None else _ranks(rank)
    arguments = read_inputs(file, key, mask, init, output)
    arguments.update(rank=ranks, rel_error=rel_error, nonnegative=nonnegative)
    arguments.update(max_iter=max_iter, tol=tol, random_state=seed, max_memory=max_memory)
    fit_and_save(
        wf.tucker, output, device=device, dtype=dtype, precision=precision, quiet=quiet, **arguments
    )
