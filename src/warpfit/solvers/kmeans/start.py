"""Starting centres. With the same seed, `plus_plus` and `at_random` pick what scikit-learn does."""

import math

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.dispatch import runs_loops
from warpfit.ops.distances import can_replay, closer, pairwise
from warpfit.ops.distances.points import Points
from warpfit.runtime.cuda.graph import Graphs

_STEPS_A_WAIT = 64  # so that Ctrl-C finds few in the queue
_LEAST_TO_CAPTURE = 16
_GROWTH = 2
_CELLS_AT_ONCE = 1 << 26


def _drawn(odds: Tensor, draws: Tensor) -> Tensor:
    cumulative = odds.cumsum(0, dtype=torch.float64)
    places = torch.searchsorted(cumulative, draws * cumulative[-1], right=True)
    return places.clamp_(max=len(odds) - 1)


def _squares_from(x: Points, rows: Tensor, closest: Tensor | None = None) -> Tensor:
    """Rounding would leave an outlier further from itself than the rest are from each other."""
    squares = pairwise(x, x, rows=rows) if closest is None else closer(x, rows, closest)
    return squares.scatter_(1, rows[:, None], 0)


def _plus_plus_in_loops(x: Points, weights: Tensor | None, draws: list[np.ndarray]) -> np.ndarray:
    from warpfit.ops.small_fits.kmeans import draw, keep_best

    shares = (torch.ones_like(x.norms) if weights is None else weights).numpy()
    closest, odds, chosen = np.full_like(shares, np.inf), np.ones_like(shares), []
    for some in draws:
        rows, odds = draw(odds, shares, some), closest
        squares = pairwise(x, x, rows=torch.from_numpy(rows)).numpy()
        chosen.append(keep_best(squares, rows, closest, shares))
    return np.array(chosen)


def plus_plus(x: Points, weights: Tensor | None, count: int, rng: np.random.RandomState) -> Tensor:
    """Greedy k-means++: of a few samples drawn by squared distance, keep the most useful."""
    device, trials = x.values.device, 2 + int(math.log(count))
    uniforms = rng.uniform(size=1), rng.uniform(size=(count - 1, trials))
    if runs_loops(device):
        rows = _plus_plus_in_loops(x, weights, [uniforms[0], *uniforms[1]])
        return x.values[torch.from_numpy(rows)].to_dense()
    first, draws = (torch.from_numpy(part).to(device) for part in uniforms)
    first = _drawn(torch.ones_like(x.norms) if weights is None else weights, first)
    chosen, turn = first.repeat(count), torch.zeros_like(first)
    closest = _squares_from(x, first)[0]

    def weighted(squares: Tensor) -> Tensor:
        return squares if weights is None else squares * weights

    def step() -> None:
        candidates = _drawn(weighted(closest), draws.index_select(0, turn)[0])
        squares = _squares_from(x, candidates, closest)
        best = weighted(squares).sum(1).argmin(0, keepdim=True)
        torch.index_select(squares, 0, best, out=closest[None])
        chosen.index_copy_(0, turn.add_(1), candidates.index_select(0, best))

    capture, workspace = can_replay(x) and count >= _LEAST_TO_CAPTURE, 16 * trials * len(x)
    with Graphs() as graphs:
        replay = graphs.replay(step, device, capture=capture, workspace=workspace)
        for done in range(1, count):
            replay()
            if done % _STEPS_A_WAIT == 0:
                turn.item()
    return x.values[chosen].to_dense()


def in_batches(x: Points, count: int, rng: np.random.RandomState) -> tuple[Tensor, Tensor]:
    """Draws by squared distance too, but each read of the data adds half as many centres.

    It also returns each sample's squared distance to the nearest centre before the last batch.
    """
    draws = torch.from_numpy(rng.uniform(size=count)).to(x.values.device)
    closest = torch.full_like(x.norms, math.inf)
    batches, done = [_drawn(torch.ones_like(closest), draws[:1])], 1
    while done < count:
        closest = _squares_from(x, batches[-1]).amin(0).clamp_(max=closest)
        size = max(min(done // _GROWTH, _CELLS_AT_ONCE // len(x)), 1)
        batches.append(_drawn(closest, draws[done : done + size]))
        done += size
    return x.values[torch.cat(batches)].to_dense(), closest


def at_random(x: Points, weights: Tensor | None, count: int, rng: np.random.RandomState) -> Tensor:
    odds = np.ones(len(x)) if weights is None else weights.double().numpy(force=True)
    repeat = int(np.count_nonzero(odds)) < count
    chosen = rng.choice(len(x), count, repeat, odds / odds.sum())
    return x.values[torch.from_numpy(chosen)].to_dense()
