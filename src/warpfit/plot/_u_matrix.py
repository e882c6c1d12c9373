import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from warpfit.estimators.som import SOM


def u_matrix(model: SOM) -> Figure:
    """Each unit's mean distance to those that share a side with it. Ridges part the clusters."""
    if not isinstance(model, SOM):
        raise TypeError(f"model must be a SOM, not {type(model).__name__}")
    grid = model._grid
    places, units = grid.places(), model.cluster_centers_.astype(np.float64)
    pairs = KDTree(places).query_pairs(1.01, output_type="ndarray")
    lengths = np.linalg.norm(units[pairs[:, 0]] - units[pairs[:, 1]], axis=1).repeat(2)
    totals, counts = (np.bincount(pairs.ravel(), w, grid.size) for w in (lengths, None))

    sides = 6 if grid.hexagonal else 4
    angles = np.pi * (2 * np.arange(sides) + 1) / sides
    corners = np.c_[np.cos(angles), np.sin(angles)] / (2 * np.cos(np.pi / sides))
    cells = PolyCollection([*(places[:, None, ::-1] + corners)], cmap="bone_r", edgecolors="face")
    cells.set_array(totals / np.maximum(counts, 1))

    figure = Figure(figsize=(6.4, 5.2), layout="compressed")
    axes = figure.subplots()
    axes.add_collection(cells)
    axes.autoscale(tight=True)
    axes.invert_yaxis()
    axes.set(aspect="equal", xlabel="column", ylabel="row", title="U-matrix", frame_on=False)
    rows, columns = (np.arange(0, side, -(-side // 10)) for side in (grid.rows, grid.columns))
    axes.set_xticks(columns)
    axes.set_yticks(places[rows * grid.columns, 0], rows)
    figure.colorbar(cells, label="mean distance to neighbours")
    return figure
