from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

from typer import Argument, Option

import warpfit as wf
from warpfit.cli import fitting


def _beta_loss(text: str) -> str | float:
    try:
        return float(text)
    except ValueError:
        return text


def _check_outputs(file: Path, output: Path, usages: Path | None) -> None:
    from warpfit.data.files import check_destination

    fitting.check_model_destination(output, file)
    if usages is not None:
        check_destination(usages, file)
        if usages.suffix.lower() != ".npy":
            raise ValueError(f"--usages writes a NumPy file. Use {usages.with_suffix('.npy')}")


def _describe_consensus(result: Any) -> str:
    lines = [f"relative error {result.rel_error:.6g}", "component  stability  samples"]
    for k, stability in enumerate(result.stability):
        lines.append(f"{k:9}  {stability:9.3f}  {(result.labels == k).sum():7}")
    return "\n".join(lines)


def nmf(
    file: Annotated[Path, Argument(help="A .npy, .npz or .mtx file.", metavar="FILE")],
    rank: Annotated[int, Option("--rank", "-r", min=1, help="The number of components.")],
    output: fitting.Output,
    transpose: Annotated[
        bool, Option("--transpose", help="FILE is features x samples, as gene files are.")
    ] = False,
    usages: Annotated[Path | None, Option(help="Also write W to this .npy file.")] = None,
    consensus: Annotated[
        bool, Option("--consensus", help="Keep the components that recur across the starts.")
    ] = False,
    n_init: Annotated[int | None, Option(min=1, help="Starts: 1, or 50 with --consensus.")] = None,
    beta_loss: Annotated[
        str, Option(help="frobenius, kullback-leibler, itakura-saito or a number.")
    ] = "frobenius",
    solver: Annotated[
        str | None, Option(help="cd, mu or additive. By default cd if the loss allows.")
    ] = None,
    init: Annotated[str | None, Option(help="random, nndsvd, nndsvda or nndsvdar.")] = None,
    alpha_w: Annotated[float | None, Option(help="The penalty on W.")] = None,
    alpha_h: Annotated[float | None, Option(help="The penalty on H; by default the same.")] = None,
    l1_ratio: Annotated[float | None, Option(help="The share of the penalties that is L1.")] = None,
    key: fitting.Key = None,
    max_iter: Annotated[int, Option(min=1, help="The most iterations.")] = 1000,
    tol: Annotated[float, Option(help="The tolerance of the stopping rule.")] = 1e-4,
    seed: fitting.Seed = None,
    device: fitting.Device = "auto",
    dtype: fitting.Dtype = None,
    precision: fitting.Precision = "highest",
    quiet: fitting.Quiet = False,
) -> None:
    """Factor the samples x features matrix in FILE as W @ H, with no negative value."""
    import numpy as np

    from warpfit.data.files import replacing
    from warpfit.estimators.nmf_options import INITS, beta_of
    from warpfit.runtime.device import choose_device

    _check_outputs(file, output, usages)
    own = {
        "solver": solver,
        "init": init,
        "alpha_W": alpha_w,
        "alpha_H": alpha_h,
        "l1_ratio": l1_ratio,
    }
    options: dict[str, Any] = {name: value for name, value in own.items() if value is not None}
    if consensus and options:
        raise ValueError(f"--consensus takes no --{next(iter(options)).lower().replace('_', '-')}")
    if init not in INITS:
        raise ValueError(f"--init must be random, nndsvd, nndsvda or nndsvdar, not {init!r}")
    loss, chosen = _beta_loss(beta_loss), choose_device(device)
    if beta_of(loss) != 2 and not consensus:
        options.setdefault("solver", "mu")
    options |= {"beta_loss": loss, "max_iter": max_iter, "tol": tol, "random_state": seed}
    options |= {"device": device, "dtype": dtype, "precision": precision}
    options |= {"n_init": n_init} if n_init else {}

    x = wf.read(file, key=key)
    if x.ndim != 2:
        raise ValueError(f"{file} must hold a matrix, but its array has shape {x.shape}")
    x, began = x.T if transpose else x, perf_counter()
    model: Any
    if consensus:
        model = wf.consensus_nmf(x, rank, progress=False if quiet else None, **options)
        w, outcome = model.usages, _describe_consensus(model)
    else:
        model = wf.NMF(rank, verbose=-1 if quiet else 0, **options)
        w = model.fit_transform(x)
        model.verbose = 0  # --quiet is no part of the model
        outcome = (
            f"reconstruction error {model.reconstruction_err_:.6g} after {model.n_iter_} iterations"
        )
    seconds = perf_counter() - began
    wf.save(model, output)
    if usages is not None:
        with replacing(usages) as written:
            np.save(written, w)
    if not quiet:
        print(f"NMF of rank {rank} of {x.shape[0]} samples x {x.shape[1]} features, ", end="")
        print(f"{w.dtype} on {chosen}, in {seconds:.2f} s\n{outcome}")
        print("wrote", *([output, "and", usages] if usages else [output]))
