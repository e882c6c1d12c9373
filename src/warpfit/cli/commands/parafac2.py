"""`parafac2`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from warpfit.cli import options
from warpfit.cli.commands.decompose import fit_decomposition, split_in_half, start_from

_FILES = "A matrix for each slice; or one file, with --groups, several --key, or three modes."
_FIT_OPTIONS = ("n_init", "ridge", "max_iter", "tol", "dtype", "precision", "max_memory")


def parafac2(
    files: Annotated[list[Path], Argument(help=_FILES, metavar="FILE...")],
    rank: options.Rank,
    output: options.Output = None,
    report: options.Report = None,
    export: options.Export = None,
    as_json: options.Json = False,
    groups: Annotated[
        str | None,
        Option(help="The column of a table, or of an .h5ad's obs, with each row's slice."),
    ] = None,
    about: Annotated[
        list[str] | None,
        Option(help="Columns that describe the rows: day,age. A table's first labels its rows."),
    ] = None,
    key: Annotated[
        list[str] | None, Option(help="Which array or sheet, or one for each slice: oslo,bergen.")
    ] = None,
    modes: Annotated[
        str | None, Option(help="A long table's slices, rows and columns: patient,day,test.")
    ] = None,
    value: options.Value = None,
    sep: options.Sep = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
    center: Annotated[bool, Option("--center", help="Take each column's mean off.")] = False,
    scale: Annotated[bool, Option("--scale", help="Scale each column to the same size.")] = False,
    nonnegative: Annotated[
        bool, Option("--nonnegative", help="Keep a and c non-negative.")
    ] = False,
    nonnegative_a: Annotated[
        bool, Option("--nonnegative-a", help="Keep only a, the slices' loadings, non-negative.")
    ] = False,
    n_init: options.Starts = None,
    n_folds: options.Folds = 3,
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
    quiet: options.Quiet = False,
) -> None:
    """Fit PARAFAC2 to matrices that share their columns, but not their rows."""
    given, ranks = options.given_to(parafac2, locals()), options.rank_or_range(rank)
    from warpfit.cli.inputs import reading_options
    from warpfit.cli.outputs import Outputs, recording_warnings
    from warpfit.cli.processes import join_processes
    from warpfit.io.slices import read_slices

    outputs = replace(Outputs(output, export, report, as_json, quiet), given=given)
    with join_processes(device) as processes, recording_warnings() as warned:
        if processes.is_distributed:
            raise ValueError("parafac2 does not take sharded data. Run it without torchrun")
        outputs.check(*files)
        start, reading = start_from(init, ranks), reading_options(given | {"key": None})
        data = read_slices(files, reading, options.names_in(key), groups, options.names_in(about))
        outputs.check_labels(data.labels)
        arguments = options.without_none(
            **{name: given[name] for name in _FIT_OPTIONS},
            nonnegative=nonnegative or [0] * nonnegative_a,
            center="2" if center else None,
            scale="2" if scale else None,
            n_folds=n_folds if isinstance(ranks, range) else None,
            init=start,
            device=processes.device,
            random_state=processes.seed_for(seed, None),
            progress=False if quiet else None,
        )
        source = options.title_of(files)
        result = fit_decomposition(source, data, "parafac2", warned, rank=ranks, **arguments)
        result.sample_mode = 0
        if split_half:
            split_in_half(result, arguments | {"model": "parafac2"})
    outputs.write(result)
