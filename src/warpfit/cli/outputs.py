"""What a fit gives the user: text or JSON, a model file, CSV files and a report."""

import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import warpfit as wf
from warpfit.cli.result import FitResult
from warpfit.data.inputs.wrappers import Labels
from warpfit.data.storage.container import check_room, is_ours
from warpfit.data.storage.files import try_destination
from warpfit.io.models.labels import encode
from warpfit.runtime.warning import warn

Writers = dict[Path, Callable[[Path], None]]

_FACTORS = re.compile(r"(factor-\d+.*|components|core|ranks)\.csv")
_NOT_MODEL_SUFFIXES = dict.fromkeys([".npy", ".npz"], "a NumPy file")
_NOT_MODEL_SUFFIXES |= dict.fromkeys([".csv", ".tsv", ".xlsx"], "a table, as --export writes")


@contextmanager
def recording_warnings() -> Iterator[list[str]]:
    """Warnings are shown as usual, each once, and listed too."""
    warned: list[str] = []
    show = warnings.showwarning

    def record(message: Any, *details: Any, **more: Any) -> None:
        if str(message) not in warned:
            warned.append(str(message))
            show(message, *details, **more)

    warnings.showwarning = record
    try:
        yield warned
    finally:
        warnings.showwarning = show


def _json_safe(value: Any) -> Any:
    """Arrays become lists, and NaN and infinity, which JSON lacks, become null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {name: _json_safe(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [*map(_json_safe, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(fields: dict[str, Any]) -> None:
    print(json.dumps(_json_safe(fields), default=str))


def check_model_destination(output: Path, *inputs: Path) -> None:
    try_destination(output, *inputs)
    if kind := _NOT_MODEL_SUFFIXES.get(output.suffix.lower()):
        raise ValueError(f"a model is not {kind}. Use -o {output.with_suffix('.safetensors')}")
    if output.exists() and output.stat().st_size and not is_ours(output):
        raise ValueError(f"-o would replace {output}, which is no model. Give another name")


def _realpath(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises for a loop of links


def _check_export(folder: Path, in_use: list[Path], exported: re.Pattern[str]) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"--export needs a folder, but {folder} is a file")
    try_destination(folder / "components.csv" if folder.exists() else folder)
    for path in in_use:
        if path.parent == _realpath(folder) and exported.fullmatch(path.name):
            raise ValueError(f"--export could write over {path}. Give another folder")
    for path in folder.glob("*.csv"):
        if exported.fullmatch(path.name):
            try_destination(path)


@dataclass
class Outputs:
    model: Path | None
    export: Path | None = None
    report: Path | None = None
    as_json: bool = False
    quiet: bool = False
    checkpoint: Path | None = None
    exported: re.Pattern[str] = _FACTORS  # the names that --export may write
    given: dict[str, Any] = field(default_factory=dict)  # the command's options, for the report

    def check(self, *inputs: Path, others: tuple[Path, ...] = ()) -> None:
        """Before the fit, so that no work is lost. `others` are further outputs."""
        files = [*map(_realpath, filter(None, (self.model, self.report, self.export, *others)))]
        if not (files or self.as_json):
            raise ValueError(
                "say what to write: -o MODEL, --report FILE.html, --export DIR or --json"
            )
        if self.checkpoint:
            files.append(_realpath(self.checkpoint))
        if len({*files}) < len(files):
            raise ValueError("two outputs have the same name. Give each its own")
        for path in filter(None, (self.checkpoint, self.report, *others)):
            try_destination(path, *inputs, is_checkpoint=path is self.checkpoint)
        if self.model:
            check_model_destination(self.model, *inputs)
        if self.report and self.report.suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"--report writes a web page. Use {self.report.with_suffix('.html')}")
        if self.export:
            _check_export(self.export, [*map(_realpath, inputs), *files], self.exported)

    def check_labels(self, labels: Labels) -> None:
        """Before the fit: that the model's file has room for them."""
        if self.model:
            check_room(self.model, json.dumps([*map(encode, labels)]))

    def write(self, result: FitResult, others: Writers | None = None) -> None:
        """The model goes first and the `others` last, so that a failure loses the least work."""
        written = []
        if self.model:
            wf.save(result.model, self.model)
            written.append(self.model)
        written += others or ()
        if self.export:
            from warpfit.io.export import write_csv

            _realpath(self.export).mkdir(exist_ok=True)
            for name, table in result.tables().items():
                write_csv(self.export / name, table)
                written.append(self.export / name)
            earlier = sorted({*self.export.iterdir()} - {*written})
            if stale := [path.name for path in earlier if self.exported.fullmatch(path.name)]:
                warn(f"{self.export} also holds {stale}, from another fit")
        if self.report:
            from warpfit.cli.report import write_report

            write_report(self.report, result, self.given)
            written.append(self.report)
        for path, write in (others or {}).items():
            write(path)
        if self.as_json:
            print_json(result.as_json() | {"files": written})
        elif not self.quiet:
            print(result.as_text(), *(f"wrote {path}" for path in written), sep="\n")
