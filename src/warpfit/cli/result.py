"""A fitted model, with what the command reports about it as text, JSON and tables."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from warpfit.analysis.modes import Mode
from warpfit.data.inputs.arrays import to_numpy

if TYPE_CHECKING:
    import pandas as pd  # slow to import, and a plain fit has no table to show

_LONGEST_NAME = 40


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
            found |= {"ranks": ranks, "reason": self.choice.reason}
        return found | {"warnings": self.warnings}

    def tables(self) -> dict[str, "pd.DataFrame"]:
        """Those of --export, by file name."""
        import pandas as pd

        found = {}
        for mode in self.modes:
            table = pd.DataFrame(mode.loadings).add_prefix("component_")
            table.insert(0, mode.title, mode.entries, allow_duplicates=True)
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
