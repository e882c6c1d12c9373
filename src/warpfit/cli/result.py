"""A fitted model, with what the command reports about it as text, JSON and tables."""

import re
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

import warpfit as wf
from warpfit.analysis.mode_kinds import samples_of
from warpfit.analysis.modes import as_cp
from warpfit.data.inputs.arrays import to_numpy
from warpfit.decomposition.mode import Mode
from warpfit.decomposition.model import Decomposition

if TYPE_CHECKING:
    import pandas as pd  # slow to import, and a plain fit has no table to show

_LONGEST_NAME = 40


def ragged_shape(model: Any) -> str:
    """Of PARAFAC2's data."""
    (slices, _, columns), least, most = model.shape, model._sizes.min(), model._sizes.max()
    rows = f"{least:,}" + f" to {most:,}" * int(most > least)
    return f"{slices:,} slices of {rows} rows and {columns:,} columns"


@dataclass
class FitResult:
    source: str  # the data's name
    model: Any
    modes: list[Mode]
    fields: dict[str, Any]  # of the JSON output
    summary: list[str]  # lines of text
    columns: dict[str, Any]  # a value for each component, or None
    warnings: list[str]
    choice: Any = None  # from `select_rank`
    _: KW_ONLY
    halves: Any = None  # from `split_half`
    # For the report's diagnostics: what was fitted, the mode of its samples, and where to work.
    data: Any = None
    mask: Any = None
    sample_mode: int | None = None
    placement: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def decomposition(self) -> Decomposition:
        return self.model if isinstance(self.model, Decomposition) else as_cp(self.modes)

    @cached_property
    def samples(self) -> Mode:
        modes = [*map(self.decomposition._mode, range(len(self.decomposition.shape)))]
        return samples_of(modes) if self.sample_mode is None else modes[self.sample_mode]

    @cached_property
    def diagnosis(self) -> "pd.DataFrame":
        """Under torchrun, every process must ask for it."""
        given = {"mode": self.samples.number, "mask": self.mask} | self.placement
        return wf.diagnose(self.decomposition, self.data, **given)

    @cached_property
    def components(self) -> "pd.DataFrame":
        import pandas as pd

        known = {name: values for name, values in self.columns.items() if values is not None}
        return pd.DataFrame(known).rename_axis("component").reset_index()

    def as_text(self) -> str:
        lines = [repr(self.choice)] if self.choice else []
        lines += self.summary
        if sum(values is not None for values in self.columns.values()) > 1:
            lines.append(self.components.to_string(index=False, float_format="{:.4g}".format))
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        found = self.fields | {"components": self.components.to_dict("records")}
        if self.choice:
            ranks = self.choice.table.reset_index().to_dict("records")
            found |= {"ranks": ranks, "reason": self.choice.reason, "doubts": self.choice.doubts}
        if self.halves:
            found["split_half"] = {"score": self.halves.score, "congruence": self.halves.congruence}
        return found | {"warnings": self.warnings}

    def tables(self) -> dict[str, "pd.DataFrame"]:
        """Those of --export, by file name."""
        import pandas as pd

        found = {}
        for mode in self.modes:
            table = mode.table().reset_index(allow_duplicates=True)
            name = re.sub(r"[^A-Za-z0-9]+", "-", f"factor-{mode.number}-{mode.name or ''}")
            found[f"{name[:_LONGEST_NAME].rstrip('-')}.csv"] = table
        if len(self.components):
            found["components.csv"] = self.components
        if hasattr(self.model, "core"):
            core = to_numpy(self.model.core)
            places = {f"mode_{m}": index.ravel() for m, index in enumerate(np.indices(core.shape))}
            found["core.csv"] = pd.DataFrame(places | {"value": core.ravel()})
        if self.choice:
            found["ranks.csv"] = self.choice.table.reset_index()
        return found
