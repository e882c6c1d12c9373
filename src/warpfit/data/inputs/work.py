"""How long a fit takes on a CPU, in multiplications. It decides where and how a job runs."""

import math

_READ = 4  # reading a cell takes as long as so many
_ENTRY = 5  # cells in the time of one mode of a sparse tensor's entry
_USUAL_SWEEPS = 200
_MOST_IN_A_LOOP = 1 << 25  # above this, BLAS on several threads repays PyTorch's calls


def sweep_work(shape: tuple[int, ...], nnz: int | None, rank: int) -> int:
    """Two passes over the cells, or one for each mode over the entries; and the rows' solves."""
    visits = 2 * math.prod(shape) if nnz is None else _ENTRY * len(shape) * nnz
    return visits * (rank + _READ) + 10 * sum(shape) * rank**2


def is_small(work: int, *, incomplete: bool) -> bool:
    """Whether a sweep is best done in one compiled loop. With missing cells, PyTorch is slower."""
    return work <= _MOST_IN_A_LOOP * (2 if incomplete else 1)


def likely_sweeps(max_iter: int, tol: float, usual: int = _USUAL_SWEEPS) -> int:
    return min(max_iter, usual) if tol else max_iter
