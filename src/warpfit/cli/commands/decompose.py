"""`cp` and `tucker`."""

from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import warpfit as wf
from warpfit.cli import options

if TYPE_CHECKING:
    from warpfit.cli.result import FitResult
    from warpfit.data.inputs.wrappers import Labelled

_OUTPUT_OPTIONS = ("output", "export", "report", "as_json", "quiet", "checkpoint")
_FIT_OPTIONS = (
    *("nonnegative", "center", "scale", "max_iter", "tol"),
    *("dtype", "precision", "max_memory", "checkpoint"),
)


def _mode(text: str | None, data: "Labelled", option: str) -> int | None:
    from warpfit.data.inputs.labels import mode_of

    if text is None:
        return None
    is_number = text not in data.names and text.removeprefix("-").isdecimal()
    return mode_of(int(text) if is_number else text, data.names, option)


def fit_decomposition(
    source: str, data: "Labelled", method: str, warned: list[str], **arguments: Any
) -> "FitResult":
    """`method` is "cp" or "tucker". For a range of CP ranks, `select_rank` chooses one."""
    from warpfit.analysis.modes import modes_of
    from warpfit.cli.result import FitResult
    from warpfit.runtime.device import noting_devices

    choice, rank = None, arguments.pop("rank", None)
    for name in arguments.keys() & {"center", "scale"}:
        arguments[name] = _mode(arguments[name], data, f"--{name}")
    fit = wf.select_rank if isinstance(rank, range) else getattr(wf, method)
    began = perf_counter()
    with noting_devices() as devices:
        model: Any = fit(data, rank, **arguments)
    seconds, device = perf_counter() - began, devices[0]
    if isinstance(rank, range):
        choice, model = model, model.models[model.rank]

    kind, dtype = type(model).__name__.removesuffix("Model"), model[0].dtype
    fields = {"kind": kind, "rank": model.rank, "shape": model.shape, "modes": data.names}
    fields |= {name: getattr(model, name) for name in ("rel_error", "n_iter", "converged")}
    fields |= {"dtype": str(dtype), "device": str(device), "seconds": seconds}
    steps = [
        f"{verb} by {data.names[mode] or f'mode {mode}'}"
        for verb, name in [("centred", "center"), ("scaled", "scale")]
        if (mode := arguments.get(name)) is not None
    ]
    summary = [
        f"{kind} of rank {model.rank} of a {' x '.join(map(str, model.shape))} tensor, "
        + ", ".join([*steps, f"{dtype} on {device}"]),
        f"relative error {model.rel_error:.6g}",
        f"{'converged' if model.converged else 'stopped'} after {model.n_iter} sweeps; "
        f"{seconds:.2f} s in all",
    ]
    if getattr(model, "ridge", 0) and not arguments.get("ridge"):
        fields["ridge"] = model.ridge
        summary.append(f"a ridge of {model.ridge:.2g} keeps it from growing in the missing cells")
    components = {"weight": model.weights, "recurrence": model.recurrence} if kind == "CP" else {}
    return FitResult(source, model, modes_of(model), fields, summary, components, warned, choice)


def _run(method: str, given: dict[str, Any], **own: Any) -> None:
    """`given` has all the command's options, and `own` the arguments that only `method` takes."""
    from warpfit.cli.inputs import read_mask, reading_options
    from warpfit.cli.outputs import Outputs, recording_warnings
    from warpfit.cli.processes import join_processes, resume_note
    from warpfit.io.arrays import read_labelled

    files, init, reading = given["files"], given["init"], reading_options(given)
    outputs = Outputs(*(given[name] for name in _OUTPUT_OPTIONS))
    mask_file = None if given["mask"] in (None, "stored") else Path(given["mask"])
    with join_processes(given["device"]) as processes, recording_warnings() as warned:
        with processes.group.sharing_errors():
            if not processes.group.rank:
                outputs.check(*files, *filter(None, [mask_file]))
            if init not in (None, "svd", "random"):
                if not Path(init).exists():
                    raise ValueError(f"--init must be svd, random or a model file, not {init!r}")
                init = wf.load(init)
            data = read_labelled(files, reading, lazy=True)
            mask = given["mask"] if mask_file is None else read_mask(mask_file, reading)
            outputs.check_labels(data.labels)
            data = processes.local_shard(data, given["max_memory"])
        arguments = options.without_none(
            **{name: given[name] for name in _FIT_OPTIONS},
            **own,
            mask=mask,
            init=init,
            device=processes.device,
            random_state=given["seed"],
            progress=False if outputs.quiet else None,
        )
        resumed = resume_note(given["checkpoint"])
        source = files[0].name + f" and {len(files) - 1} more" * (len(files) > 1)
        result = fit_decomposition(source, data, method, warned, **arguments)
        result.summary.extend(resumed)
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
    n_init: Annotated[int | None, Option(min=1, help="Starts: 1, or 10 for a range.")] = None,
    n_folds: options.Folds = 3,
    ridge: Annotated[float, Option(help="A penalty on the squared weights.")] = 0,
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
    is_range = isinstance(ranks := options.rank_or_range(rank), range)
    if is_range and init is not None:
        raise ValueError("a range of ranks starts at random, so leave out --init")
    if is_range and checkpoint:
        raise ValueError("--checkpoint is for one rank, not for a range")
    folds = n_folds if is_range else None
    _run("cp", locals(), rank=ranks, n_init=n_init, ridge=ridge, n_folds=folds)


def _ranks(text: str) -> int | list[int | None]:
    try:
        ranks = [None if word.strip().lower() == "none" else int(word) for word in text.split(",")]
    except ValueError:
        raise ValueError(
            f"--rank must be like 10 or 20,20,none, not {text!r}. To choose it, give --rel-error"
        ) from None
    return ranks if ranks[1:] or ranks[0] is None else ranks[0]


def tucker(
    files: options.Files,
    rank: Annotated[
        str | None, Option("--rank", "-r", help="One rank, or one for each mode: 20,20,none.")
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
    _run("tucker", locals(), rank=None if rank is None else _ranks(rank), rel_error=rel_error)
