"""What each layer's cut does to the network's output."""

from statistics import median

from warpfit.nn.compression.calibration import Calibration, Report
from warpfit.nn.compression.fitting import Fit
from warpfit.nn.compression.rank_selection import Candidate

_ROUNDING = 1e-9  # a cost or a divergence this small says nothing
_MOST_CAUTION = 30


def _trial_among(candidates: list[Candidate], share: float) -> Candidate:
    """At most `share` of the layer, and less if that loses too little to be measured."""
    most = min(share, 0.7) * candidates[-1].size
    small = (each for each in reversed(candidates) if each.size <= most and each.cost > 1e-4)
    return next(small, candidates[0])


def _divergence(calibration: Calibration, name: str, fit: Fit, trial: Candidate) -> float:
    """When only that layer is cut. It was fitted to these samples, and will do worse on others."""
    layers = calibration.layers.with_ties(name, new := fit.layer_for(trial))
    moved, misses = calibration.trial(calibration.network, layers)
    seen = misses[name].gap / max(misses[name].values, 1) ** 0.5
    caution = min(fit.unseen_error(new) / seen, _MOST_CAUTION) if seen else 0
    return max(moved * (1 + caution**2), _ROUNDING)


def priced_by_trials(
    budget: int,
    options: dict[str, list[Candidate]],
    fits: dict[str, Fit],
    calibration: Calibration,
    report: Report,
) -> list[list[Candidate]]:
    """The options with the network's costs, which are taken to be in proportion to a layer's own.

    Each layer is cut alone, to an even share of the budget. No layer is ever quite free.
    """
    share = budget / max(sum(candidates[-1].size for candidates in options.values()), 1)
    slopes = {}
    for name, candidates in options.items():
        if (trial := _trial_among(candidates, share)).cost > _ROUNDING:
            slopes[name] = _divergence(calibration, name, fits[name], trial) / trial.cost
        report(f"trying {name}")
    typical = median(slopes.values() or [1])
    prices = (max(slopes.get(name, typical) / typical, 1e-3) for name in options)
    return [
        [each._replace(cost=price * each.cost) for each in candidates]
        for price, candidates in zip(prices, options.values(), strict=True)
    ]
