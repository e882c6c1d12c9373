"""The options that commands share, and their parsing."""

import csv
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from warpfit.runtime.notice import logger

_FILE_HELP = "An array or a table: .npy, .csv, .xlsx, .mat, .h5, .h5ad, .nc, .mtx, .tns and more"
File = Annotated[Path, Argument(help=f"{_FILE_HELP}, or a folder from 10x.", metavar="FILE")]
Files = Annotated[
    list[Path], Argument(help=f"{_FILE_HELP}. Several of one shape are stacked.", metavar="FILE...")
]
Rank = Annotated[
    str, Option("--rank", "-r", help="The number of components, or a range to choose from: 1:8.")
]
Key = Annotated[str | None, Option(help="Which array or sheet of the file.")]
Modes = Annotated[str | None, Option(help="A long table's columns of labels: gene,donor,time.")]
Value = Annotated[str | None, Option(help="A long table's column of numbers.")]
Sep = Annotated[str | None, Option(help="A table's separator, if in doubt: ';' or tab.")]
Decimal = Annotated[str | None, Option(help="A table's decimal mark, if in doubt.")]
Encoding = Annotated[str, Option(help="A text file's encoding, such as utf-16 or cp1252.")]

Output = Annotated[Path | None, Option("--output", "-o", help="The model file to write.")]
Export = Annotated[Path | None, Option(help="A folder to write the factors in, as CSV.")]
Report = Annotated[Path | None, Option(help="An HTML page to write.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

Center = Annotated[str | None, Option(help="A mode: each of its slices has its mean taken off.")]
Scale = Annotated[str | None, Option(help="A mode: each of its slices is scaled to the same size.")]
Folds = Annotated[int, Option(min=2, help="For a range of ranks: parts held out in turn.")]
Samples = Annotated[
    str | None, Option(help="The samples' mode, for outliers and halves. By default the likeliest.")
]
Mask = Annotated[
    str | None, Option(help="A file of its own, 0 in missing cells; or, for cp, stored.")
]
Nonnegative = Annotated[bool, Option("--nonnegative", help="Keep the model non-negative.")]
Starts = Annotated[int | None, Option(min=1, help="Starts: 1, or 10 for a range.")]
SplitHalf = Annotated[
    bool, Option("--split-half", help="Also fit two halves of the samples, and match them.")
]
Ridge = Annotated[float, Option(help="A penalty on the squared weights.")]
Init = Annotated[str | None, Option(help="The first start: svd (default), random or a model file.")]
MaxIter = Annotated[int, Option(min=1, help="The most sweeps.")]
Tol = Annotated[float, Option(help="Stop when a sweep gains less than this share.")]
Seed = Annotated[
    int | None, Option(min=0, help="Makes random starts repeatable. By default one is drawn.")
]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str | None, Option(help="float32 or float64.")]
Precision = Annotated[str, Option(help="highest, high or fast.")]
MaxMemory = Annotated[str | None, Option(help="The most to allocate, such as 4GB.")]
Checkpoint = Annotated[
    Path | None, Option(help="A file to save the fit in at intervals, and to resume it from.")
]


def _set_quiet(quiet: bool) -> bool:
    logger.disabled = quiet
    return quiet


Quiet = Annotated[
    bool, Option("--quiet", "-q", help="Print only warnings and errors.", callback=_set_quiet)
]


def names_in(lists: list[str] | None) -> list[str]:
    """A name with a comma goes in double quotes, as in CSV."""
    return [name for row in csv.reader(lists or []) for name in row if name.strip()]


def title_of(files: list[Path]) -> str:
    return files[0].name + f" and {len(files) - 1} more" * (len(files) > 1)


def given_to(command: Callable[..., None], variables: dict[str, Any]) -> dict[str, Any]:
    """The command's own options, among its local `variables`."""
    return {name: variables[name] for name in inspect.signature(command).parameters}


def without_none(**options: Any) -> dict[str, Any]:
    """The options that were given, so that the function's own defaults apply."""
    return {name: value for name, value in options.items() if value is not None}


def rank_or_range(text: str) -> int | range:
    """A range includes its end, and may have a step: 5:30:5."""
    words = text.split(":")
    if len(words) <= 3 and all(word.strip().isdecimal() and int(word) > 0 for word in words):
        first, *rest = map(int, words)
        if not rest:
            return first
        if first <= rest[0]:
            return range(first, rest[0] + 1, *rest[1:])
    raise ValueError(f"--rank must be like 3, 1:8 or 5:30:5, and at least 1, not {text!r}")
