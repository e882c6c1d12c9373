from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import warpfit as wf
from warpfit.cli import options

if TYPE_CHECKING:
    from warpfit.cli.result import FitResult
    from warpfit.data.inputs.wrappers import Labelled


def _beta_loss(text: str) -> str | float:
    try:
        return float(text)
    except ValueError:
        return text


def _check_final_fit(data: "Labelled", ranks: range, consensus: bool, **given: Any) -> None:
    """Raise before the long search for a rank what the fit after it would raise."""
    import torch

    from warpfit.analysis.pool import require_room_to_cluster
    from warpfit.data.inputs import checks
    from warpfit.data.inputs.checked import Placement
    from warpfit.estimators.base import legacy_generator
    from warpfit.estimators.nmf.options import init_for, source_of
    from warpfit.runtime.warning import keeping_filters

    source = source_of(data)
    highest = max(min(ranks[-1], *source.shape), ranks[0])
    if consensus:
        require_room_to_cluster(highest, checks.starts(given.get("n_init", 2), 2))
        given["solver"] = "mu"  # which takes every loss
    model = wf.NMF(1, verbose=-1, **given)
    legacy_generator(model.random_state)
    placement = Placement(source.dtype_for(model.dtype), torch.device("cpu"))
    init = init_for(model.init, highest, source.shape)
    model._checkpoint(source, placement, init=init).adopt(placement, model.dtype)
    if model._settings().beta <= 0:  # such a loss refuses data with zeros
        with keeping_filters(""):
            model.set_params(max_iter=1, n_init=1, checkpoint=None).fit(data)


def _fit(
    source: str,
    data: "Labelled",
    rank: int,
    consensus: bool,
    warned: list[str],
    quiet: bool,
    **given: Any,
) -> "FitResult":
    import numpy as np

    from warpfit.cli.result import FitResult
    from warpfit.decomposition.mode import Mode
    from warpfit.runtime.device import noting_devices

    shape, began = data.values.shape, perf_counter()
    model: Any
    with noting_devices() as devices:
        if consensus:
            model = wf.consensus_nmf(data, rank, progress=False if quiet else None, **given)
            w, h = model.usages, model.components
        else:
            model = wf.NMF(rank, verbose=-quiet, **given)
            w, h, model.verbose = model.fit_transform(data), model.components_, 0
    seconds, kind = perf_counter() - began, "consensus NMF" if consensus else "NMF"

    fields = {"kind": kind, "rank": rank, "shape": shape, "modes": data.names}
    weights = np.linalg.norm(w.astype(float), axis=0) * np.linalg.norm(h.astype(float), axis=1)
    columns = {"weight": weights}
    if consensus:
        fields["rel_error"], outcome = model.rel_error, f"relative error {model.rel_error:.6g}"
        columns |= {"stability": model.stability, "carriers": model.carriers}
        columns["samples"] = (model.labels[:, None] == np.arange(rank)).sum(0)
    else:
        error, n_iter = model.reconstruction_err_, model.n_iter_
        fields |= {"reconstruction_error": error, "n_iter": n_iter}
        outcome = f"reconstruction error {error:.6g} after {n_iter} iterations"
    fields |= {"dtype": str(w.dtype), "device": str(devices[0]), "seconds": seconds}
    fields["seed"] = given["random_state"]
    heading = (
        f"{kind} of rank {rank} of {shape[0]} samples x {shape[1]} features, {w.dtype} on "
        f"{devices[0]}, in {seconds:.2f} s"
    )
    modes = []
    for m, (default, factor) in enumerate([("sample", w), ("feature", h.T)]):
        name = default if data.names[m] in (None, "row", "column") else data.names[m]
        modes.append(Mode(m, name, data.labels[m], factor, data.coords[m] if data.coords else {}))
    result = FitResult(source, model, modes, fields, [heading, outcome], columns, warned, data=data)
    result.sample_mode = 0
    result.placement = {"device": devices[0], "max_memory": given["max_memory"]}
    return result


def nmf(
    file: options.File,
    rank: options.Rank,
    output: options.Output = None,
    report: options.Report = None,
    export: options.Export = None,
    as_json: options.Json = False,
    key: options.Key = None,
    modes: options.Modes = None,
    value: options.Value = None,
    sep: options.Sep = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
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
    n_folds: options.Folds = 3,
    max_iter: Annotated[int, Option(min=1, help="The most iterations.")] = 1000,
    tol: Annotated[float, Option(help="The tolerance of the stopping rule.")] = 1e-4,
    seed: options.Seed = None,
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    precision: options.Precision = "highest",
    max_memory: options.MaxMemory = None,
    checkpoint: options.Checkpoint = None,
    quiet: options.Quiet = False,
) -> None:
    """Factor the samples x features matrix in FILE as W @ H, with no negative value."""
    import numpy as np

    from warpfit.cli.inputs import read_matrix, reading_options
    from warpfit.cli.outputs import Outputs, recording_warnings
    from warpfit.cli.processes import join_processes, resume_note
    from warpfit.data.storage.files import replacing
    from warpfit.estimators.nmf.options import INITS, beta_of

    reading = reading_options(given := options.given_to(nmf, locals()))
    ranks, others = options.rank_or_range(rank), (usages,) if usages else ()
    outputs = Outputs(output, export, report, as_json, quiet, checkpoint, given=given)
    if usages and usages.suffix.lower() != ".npy":
        raise ValueError(f"--usages writes a NumPy file. Use {usages.with_suffix('.npy')}")
    own = options.without_none(
        solver=solver,
        init=init,
        alpha_W=alpha_w,
        alpha_H=alpha_h,
        l1_ratio=l1_ratio,
        checkpoint=checkpoint,
    )
    if consensus and own:
        raise ValueError(f"--consensus takes no --{next(iter(own)).lower().replace('_', '-')}")
    if init not in INITS:
        raise ValueError(f"--init must be random, nndsvd, nndsvda or nndsvdar, not {init!r}")
    if beta_of(loss := _beta_loss(beta_loss)) != 2 and not consensus:
        own.setdefault("solver", "mu")
    own |= options.without_none(beta_loss=loss, max_iter=max_iter, tol=tol, n_init=n_init)
    shared: dict[str, Any] = {
        "device": device,
        "dtype": dtype,
        "precision": precision,
        "max_memory": max_memory,
    }

    with join_processes(device) as processes, recording_warnings() as warned:
        with processes.group.sharing_errors():
            if not processes.group.rank:
                outputs.check(file, others=others)
            data = processes.local_shard(read_matrix(file, reading, transpose), max_memory)
            outputs.check_labels(data.labels if consensus else data.labels[1:])
        choice, shared["random_state"] = None, processes.seed_for(seed, checkpoint)
        if isinstance(ranks, range):
            _check_final_fit(data, ranks, consensus, **own, **shared)
            shown = False if quiet else None
            choice = wf.select_rank(
                data, ranks, model="nmf", n_folds=n_folds, progress=shown, **shared
            )
            ranks = choice.rank
        resumed = resume_note(checkpoint)
        result = _fit(file.name, data, ranks, consensus, warned, quiet, **own, **shared)
        result.choice = choice
        result.summary.extend(resumed)
        if report and processes.is_distributed:
            _ = result.diagnosis

    def write_usages(path: Path) -> None:
        with replacing(path) as written:
            np.save(written, result.modes[0].loadings)

    if not processes.group.rank:
        outputs.write(result, dict.fromkeys(others, write_usages))
