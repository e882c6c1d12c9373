"""One mode's factor, with all that is known of its slices."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pandas as pd  # slow to import, and a plain fit has no table to show


class Mode(NamedTuple):
    number: int
    name: str | None
    labels: np.ndarray | None
    loadings: np.ndarray  # (size, components)
    coords: Mapping[str, np.ndarray] = MappingProxyType({})
    sizes: np.ndarray | None = None  # for PARAFAC2's rows: how many each of its matrices has

    @property
    def title(self) -> str:
        return self.name or f"mode {self.number}"

    @property
    def entries(self) -> np.ndarray:
        """The labels, or else the positions."""
        return np.arange(len(self.loadings)) if self.labels is None else np.asarray(self.labels)

    def table(self, columns: Mapping[str, np.ndarray] | None = None) -> "pd.DataFrame":
        """A row for each slice: some `columns`, or else the loadings; and then the coordinates."""
        import pandas as pd

        if columns is None:
            columns = {f"component_{k}": values for k, values in enumerate(self.loadings.T)}
        coords = {name + "_" * (name in columns): values for name, values in self.coords.items()}
        return pd.DataFrame({**columns, **coords}, pd.Index(self.entries, name=self.title))


def over_peaks(loadings: np.ndarray) -> np.ndarray:
    """Each column over its largest magnitude, in float64. One of zeros stays so."""
    return loadings / abs(loadings).max(0).astype(float).clip(min=1e-300)
