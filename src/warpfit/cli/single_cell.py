"""What `warpfit programs` reads beside the counts, and what it reports."""

import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from warpfit.analysis.modes import modes_of
from warpfit.analysis.programs.counts import Counts
from warpfit.analysis.programs.result import GenePrograms
from warpfit.cli.result import FitResult
from warpfit.data.inputs.wrappers import Labelled
from warpfit.data.storage.files import replacing
from warpfit.io.formats.hdf5 import obs_column
from warpfit.io.paths import extension_of, import_optional, reading
from warpfit.runtime.warning import keeping_filters

EXPORTED = re.compile(r"(usages|scores|spectra|top-genes|components|ranks)\.csv")
_TOP_GENES, _PRINTED_GENES = 100, 6


def read_groups(path: Path, data: Labelled, columns: list[str], saved: Any) -> list[pd.Series]:
    """Each column of `obs`, checked before the fit, or against the cells of a `saved` result."""
    from warpfit.plot._programs import groups_of

    if extension_of(path) != ".h5ad" or data.names != ("obs", "var"):
        raise ValueError(f"--by needs an .h5ad file of cells x genes, but {path} is none")
    found = []
    for name in columns:
        with reading(path):
            texts, order = obs_column(path, name)
        column = pd.Series(texts, data.labels[0], "category", name).cat.set_categories(order)
        try:
            groups_of(column, column.index if saved is None else saved.usages.index)
        except ValueError as error:
            raise ValueError(f"--by {name}: {error}") from None
        found.append(column)
    return found


def check_annotated(path: Path) -> None:
    import_optional("anndata", "anndata", "--annotate")
    if path.suffix.lower() != ".h5ad":
        raise ValueError(f"--annotate writes an AnnData. Use {path.with_suffix('.h5ad')}")


def write_annotated(path: Path, source: Path, data: Labelled, model: GenePrograms) -> None:
    """All of an .h5ad is kept. Other files give only their counts."""
    anndata = import_optional("anndata", "anndata", "--annotate")
    with (
        keeping_filters(".* names are not unique", ".* repeats the gene", "Transforming to str"),
        anndata.settings.override(allow_write_nullable_strings=True),
    ):
        if extension_of(source) == ".h5ad" and data.names == ("obs", "var"):
            adata = anndata.read_h5ad(source)
        else:
            counts = Counts.of(data, None).copied()
            obs, var = (pd.DataFrame(index=i.astype(str)) for i in (counts.cells, counts.genes))
            floats = counts.matrix.astype(np.result_type(counts.matrix.dtype, np.float32))
            adata = anndata.AnnData(scipy.sparse.csr_matrix(floats), obs, var)
        model.annotate(adata)
        with TemporaryDirectory(dir=path.resolve().parent) as folder:  # HDF5 opens its own file
            adata.write_h5ad(whole := Path(folder, path.name))
            with whole.open("rb") as written, replacing(path) as file:
                shutil.copyfileobj(written, file)


@dataclass
class ProgramsResult(FitResult):
    groups: list[pd.Series] = field(default_factory=list)  # of the cells, to show usages by

    @classmethod
    def of(
        cls,
        source: str,
        model: GenePrograms,
        groups: list[pd.Series],
        warned: list[str],
        seconds: float,
        devices: list[torch.device],
    ) -> Self:
        """With no `devices`, the starts were not fitted now."""
        shape, starts = (len(model.usages), len(model.scores)), model._starts.components
        n_init, ranks = len(starts[model.n_components]), ", ".join(map(str, starts))
        fields = {"kind": "gene programmes", "rank": model.n_components, "shape": shape}
        fields |= {"fitted_genes": len(model.genes), "n_init": n_init, "seconds": seconds}
        fields |= {"density_threshold": model.density_threshold}
        fields |= {"device": str(devices[-1]) if devices else None}
        summary = [
            f"{model.n_components} gene programmes in {shape[0]:,} cells x {shape[1]:,} genes",
            f"{n_init} starts for k = {ranks}, on {len(model.genes):,} genes"
            + (f"; {seconds:.1f} s on {devices[-1]}" if devices else ""),
        ]
        columns = {
            "usage": model.usages.mean().to_numpy(),
            "stability": model.stability.to_numpy(),
            "carriers": model.carriers.to_numpy(),
            "top_genes": [[*genes] for _, genes in model.top_genes(_PRINTED_GENES).items()],
        }
        return cls(source, model, modes_of(model), fields, summary, columns, warned, None, groups)

    @property
    def programs(self) -> pd.DataFrame:
        table = self.components.rename(columns={"component": "program"})
        return table.assign(top_genes=[" ".join(map(str, genes)) for genes in table["top_genes"]])

    def as_text(self) -> str:
        show, table = {"index": False, "float_format": "{:.3f}".format}, self.programs
        choice = [self.model.table.reset_index().to_string(**show), self.model.reason, ""]
        genes = ["top genes", *table.pop("top_genes")]
        rows = map("  ".join, zip(table.to_string(**show).splitlines(), genes, strict=True))
        return "\n".join([*choice * (len(self.model.table) > 1), *self.summary, *rows])

    def as_json(self) -> dict[str, Any]:
        ranks = self.model.table.reset_index().to_dict("records")
        choice = {"ranks": ranks, "recommended": self.model.recommended}
        return super().as_json() | choice | {"reason": self.model.reason}

    def tables(self) -> dict[str, pd.DataFrame]:
        model = self.model
        return {
            "usages.csv": model.usages.reset_index(names="cell"),
            "scores.csv": model.scores.reset_index(names="gene"),
            "spectra.csv": model.spectra.reset_index(names="gene"),
            "top-genes.csv": model.top_genes(_TOP_GENES),
            "components.csv": self.programs,
            "ranks.csv": model.table.reset_index(),
        }
