"""Generated sparse matrices, as float64 torch CSR with 32-bit indices and random values."""

from functools import partial
from itertools import product

import torch


def _matrix(rows, columns, size, height=None):
    """Repeated places are stored once."""
    places, height = (rows * size + columns).unique(), height or size
    pointers = torch.searchsorted(places, size * torch.arange(height + 1, device=places.device))
    values = torch.randn(len(places), dtype=torch.float64, device=places.device)
    return torch.sparse_csr_tensor(
        pointers.int(), (places % size).int(), values, (height, size), check_invariants=False
    )


def stencil(side, axes, reach, unknowns=1, device="cuda"):
    """A grid whose nodes touch those that are one step away along up to `reach` axes."""
    torch.manual_seed(0)
    nodes = torch.arange(side**axes, device=device).view(*[side] * axes)
    ends = {-1: slice(None, -1), 0: slice(None), 1: slice(1, None)}
    steps = [s for s in product((-1, 0, 1), repeat=axes) if sum(map(abs, s)) <= reach]
    rows, columns = (
        unknowns * torch.cat([nodes[tuple(ends[sign * i] for i in s)].flatten() for s in steps])
        for sign in (-1, 1)
    )
    pairs = torch.arange(unknowns**2, device=device)[:, None]
    return _matrix(rows + pairs // unknowns, columns + pairs % unknowns, unknowns * side**axes)


def uniform(size, each, device="cuda"):
    """Entries at independent places, `each` to a row on average."""
    torch.manual_seed(0)
    return _matrix(*torch.randint(size, (2, each * size), device=device), size)


def scattered(shape, entries, device="cuda"):
    """The same for any shape."""
    torch.manual_seed(0)
    return _matrix(*(torch.randint(n, (entries,), device=device) for n in shape), *shape[::-1])


def rmat(scale, edges, device="cuda"):
    """A directed power-law graph, with quadrant probabilities 0.57, 0.19, 0.19 and 0.05."""
    torch.manual_seed(0)
    rows = columns = 0
    for _ in range(scale):
        draw = torch.rand(edges << scale, device=device)
        rows = 2 * rows + (draw >= 0.76)
        columns = 2 * columns + ((draw >= 0.57) & (draw < 0.76) | (draw >= 0.95))
    return _matrix(rows, columns, 1 << scale)


MESHES = {
    "5-point 1500²": partial(stencil, 1500, 2, 1),
    "27-point 100³": partial(stencil, 100, 3, 3),
    "27-point, 3 unknowns, 35³": partial(stencil, 35, 3, 3, 3),
}
GENERATED = MESHES | {
    "uniform, 10⁶ rows, 8 a row": partial(uniform, 10**6, 8),
    "R-MAT 16, 8 edges": partial(rmat, 16, 8),
    "R-MAT 18, 4 edges": partial(rmat, 18, 4),
}
LARGEST = {
    "27-point, 3 unknowns, 50³": partial(stencil, 50, 3, 3, 3),
    "R-MAT 18, 16 edges": partial(rmat, 18, 16),
}

# In the folder `sparse` of WARPFIT_DATA: from the SuiteSparse Matrix Collection and from SNAP.
REAL = [
    *["bcsstk16", "bcsstk18", "bratu3d", "cvxbqp1", "rajat01", "bayer10", "cage11", "ct2010"],
    *["luxembourg_osm", "adder_dcop_05", "wiki-Vote", "email-Enron", "ca-CondMat", "ca-HepPh"],
    *["p2p-Gnutella31", "ego-Facebook"],
]
