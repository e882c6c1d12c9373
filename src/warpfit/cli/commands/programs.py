from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

from typer import Argument, Option

import warpfit as wf
from warpfit.cli import options

_FILE_HELP = (
    "Raw counts of cells x genes: .h5ad, a folder or .h5 from 10x, or any matrix. Or a result that "
    "-o wrote, to choose another k from it."
)


def _read_genes(path: Path, encoding: str) -> list[str]:
    from warpfit.io.paths import open_text, reading

    with reading(path), open_text(path, encoding) as text:
        return [name for line in text if (name := line.strip().strip('"'))]


def _saved_result(path: Path, ranks: Any, counts: Path | None, fitting: dict[str, Any]) -> Any:
    """None if the file holds counts. The options must suit the one or the other."""
    from warpfit.data.storage.container import is_ours

    if not (path.is_file() and is_ours(path)):
        if counts:
            raise ValueError(f"--counts goes with a result that -o wrote, but {path} is none")
        if not ranks:
            raise ValueError("give --rank: the number of programmes, or a range such as 5:15")
        return None
    if type(saved := wf.load(path)).__name__ != "GenePrograms":
        raise ValueError(f"{path} holds a {type(saved).__name__}, not counts or gene programmes")
    if fitting:
        flag = next(iter(fitting)).replace("random_state", "seed").replace("_", "-")
        raise ValueError(f"{path} is fitted already, so leave out --{flag}")
    if ranks and ranks not in (fitted := saved.table.index.tolist()):
        raise ValueError(f"--rank must be one of the k in {path}: {fitted}")
    return saved


def programs(
    file: Annotated[Path, Argument(help=_FILE_HELP, metavar="FILE")],
    rank: Annotated[
        str | None, Option("--rank", "-r", "-k", help="The number of programmes, or a range: 5:15.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="A file for the result, with all its starts.")
    ] = None,
    report: options.Report = None,
    export: options.Export = None,
    as_json: options.Json = False,
    annotate: Annotated[
        Path | None, Option(help="An .h5ad file to write: the data with the programmes in it.")
    ] = None,
    by: Annotated[
        list[str] | None, Option(help="A column of an .h5ad's obs, to report the usages by.")
    ] = None,
    counts: Annotated[
        Path | None, Option(help="If FILE is a result: the file that it was fitted to.")
    ] = None,
    layer: Annotated[str | None, Option(help="The layer of an .h5ad with the raw counts.")] = None,
    key: options.Key = None,
    sep: options.Sep = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = "utf-8",
    transpose: Annotated[bool, Option("--transpose", help="The counts are genes x cells.")] = False,
    n_top_genes: Annotated[
        int | None, Option(min=1, help="How many overdispersed genes to fit: 2000.")
    ] = None,
    genes: Annotated[
        Path | None, Option(help="A text file of the genes to fit instead, one a line.")
    ] = None,
    n_init: Annotated[int | None, Option(min=2, help="Starts for each k: 100.")] = None,
    density_threshold: Annotated[
        float | None, Option(help="Drop components this far from their neighbours: 0.5.")
    ] = None,
    max_iter: Annotated[int | None, Option(min=1, help="The most iterations: 1000.")] = None,
    tol: Annotated[float | None, Option(help="The tolerance of the stopping rule: 1e-4.")] = None,
    seed: options.Seed = None,
    device: options.Device = "auto",
    dtype: options.Dtype = None,
    max_memory: options.MaxMemory = None,
    quiet: options.Quiet = False,
) -> None:
    """Find gene programmes in the raw single-cell counts in FILE, as cNMF does."""
    from warpfit.cli import single_cell
    from warpfit.cli.inputs import read_matrix, reading_options
    from warpfit.cli.outputs import Outputs, recording_warnings
    from warpfit.cli.processes import join_processes
    from warpfit.data.inputs.shards import Replicated
    from warpfit.runtime.device import noting_devices

    given = options.given_to(programs, locals())
    if layer and key:
        raise ValueError("give --layer or --key, not both")
    key = f"layers/{layer}" if layer else key
    reading, ranks = reading_options(locals()), rank and options.rank_or_range(rank)
    fitting = options.without_none(
        n_top_genes=n_top_genes,
        genes=genes and _read_genes(genes, encoding),
        n_init=n_init,
        max_iter=max_iter,
        tol=tol,
        dtype=dtype,
        random_state=seed,
    )
    threshold = options.without_none(density_threshold=density_threshold)
    outputs = Outputs(
        output, export, report, as_json, quiet, exported=single_cell.EXPORTED, given=given
    )
    saved = _saved_result(file, ranks, counts, fitting)
    source, others = counts if saved else file, (annotate,) if annotate else ()
    if by and not report:
        raise ValueError("--by draws the usages in the report, so give --report too")
    if source is None and (by or annotate):
        raise ValueError("--by and --annotate need the data. Give its file with --counts")

    with join_processes(device) as processes, recording_warnings() as warned:
        with processes.group.sharing_errors():
            if not processes.group.rank:
                outputs.check(*filter(None, (file, counts, genes)), others=others)
            if annotate:
                single_cell.check_annotated(annotate)
            data: Any = source and read_matrix(source, reading, transpose)
            groups = (
                single_cell.read_groups(source, data, options.names_in(by), saved)
                if source and by
                else []
            )
            outputs.check_labels(data.labels if data else ())
        began = perf_counter()
        with noting_devices() as devices:
            if saved is None:
                fitting |= {"device": processes.device, "max_memory": max_memory} | threshold
                fitting["random_state"] = processes.seed_for(seed)
                shared, shown = Replicated(data, processes.group), False if quiet else None
                model = wf.gene_programs(shared, ranks, progress=shown, **fitting)
            else:
                needed = None if saved._starts.owns_counts else data
                model = (
                    saved.select(ranks, counts=needed, **threshold) if ranks or threshold else saved
                )
        seconds = perf_counter() - began
    if not processes.group.rank:
        result = single_cell.ProgramsResult.of(file.name, model, groups, warned, seconds, devices)
        result.fields["seed"] = fitting.get("random_state")
        write = partial(single_cell.write_annotated, source=source or file, data=data, model=model)
        outputs.write(result, dict.fromkeys(others, write))
