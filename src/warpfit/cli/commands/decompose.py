"""`cp` and `tucker`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import warpfit as wf
from warpfit.cli import options

if TYPE_CHECKING:
    from warpfit.cli.result import FitResult
    from warpfit.data.inputs.slices import Slices
    from warpfit.data.inputs.wrappers import Labelled

_OUTPUT_OPTIONS = ("output", "export", "report", "as_json", "quiet", "checkpoint")
_FIT_OPTIONS = (
    *("nonnegative", "center", "scale", "max_iter", "tol"),
    *("dtype", "precision", "max_memory", "checkpoint"),
)
_NOT_FOR_HALVES = {"rank", "n_folds", "hold_out", "init", "checkpoint"}
_STARTS_A_HALF = 10


def _mode(text: str | None, data: "Labelled | Slices", option: str) -> int | None:
    from warpfit.data.inputs.labels import mode_of

    if text is None:
        return None
    is_number = text not in data.names and text.removeprefix("-").isdecimal()
    return mode_of(int(text) if is_number else text, data.names, option)


def fit_decomposition(
    source: str, data: "Labelled | Slices", method: str, warned: list[str], **arguments: Any
) -> "FitResult":
    """`method` is the name of a function. For a range of ranks, `select_rank` chooses one."""
    from warpfit.analysis.modes import modes_of
    from warpfit.cli.result import FitResult, ragged_shape
    from warpfit.runtime.device import noting_devices

    choice, rank = None, arguments.pop("rank", None)
    for name in arguments.keys() & {"center", "scale"}:
        arguments[name] = _mode(arguments[name], data, f"--{name}")
    fit = partial(wf.select_rank, model=method) if isinstance(rank, range) else getattr(wf, method)
    began = perf_counter()
    with noting_devices() as devices:
        model: Any = fit(data, rank, **arguments)
    seconds, device = perf_counter() - began, devices[0]
    if isinstance(rank, range):
        choice, model = model, model.models[model.rank]

    kind, dtype = model._kind.removeprefix("Poisson "), model[0].dtype
    fields = {"kind": kind, "rank": model.rank, "shape": model.shape, "modes": data.names}
    fields |= {name: getattr(model, name) for name in ("rel_error", "n_iter", "converged")}
    fields |= {"dtype": str(dtype), "device": str(device), "seconds": seconds}
    fields |= {name: getattr(model, name) for name in ("explained_variance", "component_variance")}
    fields["seed"] = arguments.get("random_state")
    steps = [
        f"{verb} by {model._mode(mode).title}"
        for verb, name in [("centred", "center"), ("scaled", "scale")]
        if (mode := arguments.get(name)) is not None
    ]
    if constraints := getattr(model, "constraints", None):
        fields["constraints"] = {mode: repr(each) for mode, each in constraints.items()}
        steps += [f"{each} along {model._mode(mode).title}" for mode, each in constraints.items()]
    if getattr(model, "deviance", None) is not None:
        fields |= {"loss": model.loss, "deviance": model.deviance}
    shape = (
        ragged_shape(model)
        if kind == "PARAFAC2"
        else f"a {' x '.join(map(str, model.shape))} tensor"
    )
    summary = [
        f"{model._kind} of rank {model.rank} of {shape}, "
        + ", ".join([*steps, f"{dtype} on {device}"]),
        "{} {:.6g}".format(*model._figure),
        f"{'converged' if model.converged else 'stopped'} after {model.n_iter} sweeps; "
        f"{seconds:.2f} s in all",
    ]
    if getattr(model, "ridge", 0) and not arguments.get("ridge"):
        fields["ridge"] = model.ridge
        summary.append(f"a ridge of {model.ridge:.2g} keeps it from growing in the missing cells")
    components = (
        {"weight": model.weights, "recurrence": model.recurrence} if kind != "Tucker" else {}
    )
    result = FitResult(source, model, modes_of(model), fields, summary, components, warned, choice)
    result.data, result.mask = data, arguments.get("mask")
    result.placement = {"device": device, "max_memory": arguments.get("max_memory")}
    return result


def split_in_half(result: "FitResult", arguments: dict[str, Any]) -> None:
    """With the fit's own `arguments`."""
    from warpfit.runtime.warning import warn

    own = {name: arguments[name] for name in arguments.keys() - _NOT_FOR_HALVES}
    for name in own.keys() & {"center", "scale"}:
        own[name] = _mode(own[name], result.data, f"--{name}")
    own["n_init"], samples = max(own.get("n_init", 1), _STARTS_A_HALF), result.samples
    try:
        result.halves = wf.split_half(result.data, result.model.rank, mode=samples.number, **own)
    except (MemoryError, ValueError) as error:  # which must not cost the fit
        warn(f"the data was not split in half: {error}")
    else:
        result.summary.append(
            f"two halves along {samples.title} match at {result.halves.score:.4f}"
        )


def start_from(init: str | None, rank: Any) -> Any:
    if isinstance(rank, range) and init is not None:
        raise ValueError("each rank of a range has its own starts, so leave out --init")
    if init in (None, "svd", "random"):
        return init
    if not Path(init).exists():
        raise ValueError(f"--init must be svd, random or a model file, not {init!r}")
    return wf.load(init)


def _constraints(given: dict[str, Any], data: "Labelled") -> dict[int, Any] | None:
    """From --unimodal MODE, --l1 MODE=STRENGTH and --smooth MODE=STRENGTH."""
    found: list[tuple[Any, Any]] = []
    for text in given.get("unimodal") or ():
        found.append((_mode(text, data, "--unimodal"), wf.constraints.Unimodal()))
    for option, kind in [("l1", wf.constraints.L1), ("smooth", wf.constraints.Smooth)]:
        for text in given.get(option) or ():
            mode, _, number = text.rpartition("=")
            try:
                strength = float(number if mode else "")
            except ValueError:
                raise ValueError(f"--{option} must be like time=0.5, not {text!r}") from None
            found.append((_mode(mode, data, f"--{option}"), kind(strength)))
    if len(dict(found)) < len(found):
        raise ValueError("a mode can take only one of --unimodal, --l1 and --smooth")
    return dict(found) or None


def _run(method: str, given: dict[str, Any], **own: Any) -> None:
    """`given` has all the command's options, and `own` the arguments that only `method` takes."""
    from warpfit.cli.inputs import read_mask, reading_options, sorted_along
    from warpfit.cli.outputs import Outputs, recording_warnings
    from warpfit.cli.processes import join_processes, resume_note
    from warpfit.io.arrays import read_labelled

    files, reading = given["files"], reading_options(given)
    if isinstance(own["rank"], range) and given["checkpoint"]:
        raise ValueError("--checkpoint is for one rank, not for a range")
    outputs = replace(Outputs(*(given[name] for name in _OUTPUT_OPTIONS)), given=given)
    mask_file = None if given["mask"] in (None, "stored") else Path(given["mask"])
    with join_processes(given["device"]) as processes, recording_warnings() as warned:
        with processes.group.sharing_errors():
            if not processes.group.rank:
                outputs.check(*files, *filter(None, [mask_file]))
            init = start_from(given["init"], own["rank"])
            data = read_labelled(files, reading, lazy=True)
            mask = given["mask"] if mask_file is None else read_mask(mask_file, reading)
            outputs.check_labels(data.labels)
            sample_mode = _mode(given["samples"], data, "--samples")
            own["constraints"] = constraints = _constraints(given, data)
            mask_follows = all(part is not None for part in getattr(mask, "labels", ()))
            for mode, constraint in (constraints or {}).items():
                if mask_follows and not isinstance(constraint, wf.constraints.L1):
                    data = sorted_along(data, mode)
            if given.get("split_half") and processes.is_distributed:
                raise ValueError("--split-half cannot take sharded data. Run it without torchrun")
            data = processes.local_shard(data, given["max_memory"])
        arguments = options.without_none(
            **{name: given[name] for name in _FIT_OPTIONS},
            **own,
            mask=mask,
            init=init,
            device=processes.device,
            random_state=processes.seed_for(given["seed"], given["checkpoint"]),
            progress=False if outputs.quiet else None,
        )
        resumed = resume_note(given["checkpoint"])
        result = fit_decomposition(options.title_of(files), data, method, warned, **arguments)
        result.summary.extend(resumed)
        result.sample_mode = sample_mode
        if given.get("split_half"):
            split_in_half(result, arguments)
        if outputs.report and processes.is_distributed:
            _ = result.diagnosis
    if not processes.group.rank:
        outputs.write(result)


def cp(
    files: options.Files,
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
    center: options.Center = None,
    scale: options.Scale = None,
    mask: options.Mask = None,
    nonnegative: options.Nonnegative = False,
    loss: Annotated[str, Option(help="squared, or poisson for counts.")] = "squared",
    unimodal: Annotated[
        list[str] | None, Option(help="A mode with one peak in each component.")
    ] = None,
    l1: Annotated[
        list[str] | None, Option(help="A mode to thin out, and how much: gene=0.5.")
    ] = None,
    smooth: Annotated[
        list[str] | None, Option(help="A mode to smooth, and how much: time=10.")
    ] = None,
    n_init: options.Starts = None,
    n_folds: options.Folds = 3,
    hold_out: Annotated[str, Option(help="For a range of ranks: auto, cells or fibers.")] = "auto",
    samples: options.Samples = None,
    split_half: options.SplitHalf = False,
    ridge: options.Ridge = 0,
    init: options.Init = None,
    max_iter: options.MaxIter = 1000,
    tol: options.Tol = 1e-6,
    seed: options.Seed = None,
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    precision: options.Precision = "highest",
    max_memory: options.MaxMemory = None,
    checkpoint: options.Checkpoint = None,
    quiet: options.Quiet = False,
) -> None:
    """Fit a CP decomposition to the tensor in FILE."""
    given, ranks = options.given_to(cp, locals()), options.rank_or_range(rank)
    folds = {"n_folds": n_folds, "hold_out": hold_out} if isinstance(ranks, range) else {}
    _run("cp", given, rank=ranks, loss=loss, n_init=n_init, ridge=ridge, **folds)


def _ranks(text: str) -> int | range | list[int | None]:
    if ":" in text:
        return options.rank_or_range(text)
    try:
        ranks = [None if word.strip().lower() == "none" else int(word) for word in text.split(",")]
    except ValueError:
        raise ValueError(f"--rank must be like 10, 20,20,none or 1:8, not {text!r}") from None
    return ranks if ranks[1:] or ranks[0] is None else ranks[0]


def tucker(
    files: options.Files,
    rank: Annotated[
        str | None,
        Option("--rank", "-r", help="One rank, one for each mode (20,20,none), or a range: 1:8."),
    ] = None,
    rel_error: Annotated[float | None, Option(help="Choose ranks that keep this error.")] = None,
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
    center: options.Center = None,
    scale: options.Scale = None,
    mask: options.Mask = None,
    nonnegative: options.Nonnegative = False,
    samples: options.Samples = None,
    init: options.Init = None,
    max_iter: options.MaxIter = 1000,
    tol: options.Tol = 1e-6,
    seed: options.Seed = None,
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    precision: options.Precision = "highest",
    max_memory: options.MaxMemory = None,
    checkpoint: options.Checkpoint = None,
    quiet: options.Quiet = False,
) -> None:
    """Fit a Tucker decomposition to the tensor in FILE."""
    if (rank is None) == (rel_error is None):
        raise ValueError("give either --rank or --rel-error")
    given = options.given_to(tucker, locals())
    _run("tucker", given, rank=None if rank is None else _ranks(rank), rel_error=rel_error)
