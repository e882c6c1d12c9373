"""Fit linear layers again, to make up for the errors of the layers before them."""

from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, nn

from warpfit.nn.compression.batches import Batch
from warpfit.nn.compression.calibration import Calibration, Report
from warpfit.nn.compression.fitting import KeepingOutputs
from warpfit.nn.compression.moments import Moments
from warpfit.nn.compression.rank_selection import Candidate
from warpfit.nn.compression.running import hooked, outputs_for
from warpfit.nn.factored import linear_on

# A pass for each layer would take the square of the depth, so neighbours are fitted together.
# They would each make up for the same error, so each takes only half of the step.
STAGES, _STEP = 6, 0.5


class _Seen(BaseException):
    """It ends a forward pass, whatever that catches."""


def _calls(network: nn.Module, names: list[str], batch: Batch, side: int) -> dict[str, Tensor]:
    """Each layer's first input (side 0) or output (side 1). The rest of the pass is spared."""
    found: dict[str, Tensor] = {}

    def keep(name: str, *sides: Tensor) -> None:
        if name not in found:
            found[name] = sides[side].clone()
        if len(found) == len(names):
            raise _Seen

    with hooked(network, names, keep), suppress(_Seen):
        outputs_for(network, batch)
    return found


def _stage(
    calibration: Calibration, network: nn.Module, chosen: dict[str, Candidate]
) -> dict[str, nn.Module]:
    """Layers that take what `network` gives them towards the original's outputs."""
    layers, names = calibration.layers, [*chosen]
    moments = {name: Moments(layers[name]) for name in names}
    for batch in calibration.spare:
        wanted = _calls(calibration.network, names, batch, 1)
        for name, x in _calls(network, names, batch, 0).items():
            # An expert of a mixture may get other rows than it did.
            if name in wanted and x.shape[:-1] == wanted[name].shape[:-1]:
                x, y = (calibration.real(name, batch, side) for side in (x, wanted[name]))
                moments[name].add(x, y - layers[name](x.to(layers[name].weight.dtype)))
    new: dict[str, nn.Module] = {}
    for name, seen in moments.items():
        if seen.rows and seen.is_finite():
            layer, (weight, shift) = layers[name], seen.regression()
            bias = None if layer.bias is None else layer.bias + _STEP * shift.to(layer.bias)
            target = linear_on(layer.weight + _STEP * weight.to(layer.weight), bias)
            fit = KeepingOutputs(target, seen, calibration.shares(name))
            new[name] = fit.layer_for(chosen[name])
    return new


def refit(
    calibration: Calibration, new: dict[str, Any], chosen: dict[str, Candidate], report: Report
) -> None:
    """Update `new` in the order of the calls. A stage is kept if the trials' samples gain by it."""
    plain = {name for name, each in chosen.items() if each.shapes and len(each.ranks) == 2}
    linear = [name for name in calibration.order if name in plain]
    network, least = calibration.checked_network(new)
    if not (linear and calibration.spare and len(new) > 1):
        return
    for stage in np.array_split(np.array(linear), min(STAGES, len(linear))):
        trial = _stage(calibration, network, {name: chosen[name] for name in stage.tolist()})
        if (found := calibration.trial(network, trial)[0]) < least:
            least = found
            for name, layer in trial.items():
                new[name].load_state_dict(layer.state_dict())
        report(f"refitting {stage[-1]}")
