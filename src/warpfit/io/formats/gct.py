"""The Broad Institute's GCT, versions 1.2 and 1.3: genes × samples, below their counts."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.paths import ReadOptions, open_text
from warpfit.io.tables import delimited


def load(path: Path, options: ReadOptions, lazy: bool) -> Labelled:
    with open_text(path, options.encoding) as text:
        version, sizes = text.readline().split(), text.readline().split()
    counts = {"#1.2": 2, "#1.3": 4}.get(version[0] if version else "")
    if len(sizes) != counts or not all(map(str.isdecimal, sizes)):
        raise ValueError("it must begin with #1.2 or #1.3, and then a line of its sizes")
    # Columns about the genes follow their names, and rows about the samples follow theirs.
    genes, samples, annotation_columns, annotation_rows = [*map(int, sizes), 1, 0][:4]
    table = delimited.load(
        path, replace(options, sep="\t"), lambda place, _: place > annotation_columns, titles=2
    )
    table.drop_first_rows(annotation_rows)
    places = range(1 + annotation_columns, len(table.header))
    if (len(table), len(places)) != (genes, samples):
        raise ValueError(
            f"its second line promises {genes} genes and {samples} samples, but it has "
            f"{len(table)} and {len(places)}"
        )
    labels = table.texts(0).astype(str), np.array(table.header[places.start :])
    return Labelled(table.numbers(places), ("gene", "sample"), labels)
