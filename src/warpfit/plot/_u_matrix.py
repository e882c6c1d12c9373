from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from scipy.spatial import KDTree

from warpfit.estimators.som import SOM
from warpfit.plot._canvas import Canvas


def u_matrix(model: SOM, *, ax: Any = None) -> Figure:
    """Draw the U-matrix of a self-organising map.

    Each unit is a square or a hexagon, shaded by the mean distance from its weights to those
    of the units that share a side with it. Light regions are clusters, and dark ridges are the
    borders between them.

    Parameters
    ----------
    model : SOM
        A fitted map.
    ax : matplotlib Axes, Figure or SubFigure, default=None
        Where to draw. None makes a figure.

    Returns
    -------
    figure : matplotlib.figure.Figure
        Its axes are the map and the colour bar. Write it with `savefig`.

    See Also
    --------
    SOM : Fit a map.

    References
    ----------
    Ultsch, A. and Siemon, H. P. (1990). Kohonen's self organizing feature maps for exploratory
    data analysis. Proceedings of the International Neural Network Conference, 305-308.

    Examples
    --------
    A map of one row has a ridge in the middle, between two clusters:

    >>> import numpy as np
    >>> import warpfit as wf
    >>> points = np.random.default_rng(0).normal(size=(2, 50, 2)) + [[[0]], [[20]]]
    >>> figure = wf.plot.u_matrix(wf.SOM((1, 7), random_state=0).fit(points.reshape(-1, 2)))
    >>> int(figure.axes[0].collections[0].get_array().argmax())
    3
    >>> figure.savefig("u-matrix.png")
    """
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

    canvas = Canvas(
        Figure(figsize=(6.4, 5.2), layout="compressed").subplots() if ax is None else ax, (0, 0), 1
    )
    (axes,) = canvas.panels(1)
    axes.add_collection(cells)
    axes.autoscale(tight=True)
    axes.invert_yaxis()
    axes.set(aspect="equal", xlabel="column", ylabel="row", title="U-matrix", frame_on=False)
    rows, columns = (np.arange(0, side, -(-side // 10)) for side in (grid.rows, grid.columns))
    axes.set_xticks(columns)
    axes.set_yticks(places[rows * grid.columns, 0], rows)
    canvas.figure.colorbar(cells, ax=axes, label="mean distance to neighbours")
    return canvas.finished()
