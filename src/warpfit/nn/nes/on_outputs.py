"""Noise on the outputs of a stack's layers, drawn anew for each sample."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from warpfit.nn.nes.stack import Block, Stack
from warpfit.ops import perturb
from warpfit.ops.perturb.noise import Noise


def shares(widths: list[int], pairs: int) -> list[range]:
    """At least a pair each. Square roots give the least sum of squared relative errors."""
    roots = np.sqrt([0, *widths]).cumsum()
    ends = np.arange(len(roots)) + (roots / roots[-1] * (pairs - len(widths))).round().astype(int)
    return [range(*ends) for ends in pairwise(ends.tolist())]


def _fuses(block: Block, later: list[Block]) -> bool:
    layer = later[0].layer if later and not block.others else None
    return type(layer) is nn.Linear and perturb.fuses(layer.weight)


class OnOutputs:
    """A sample's losses estimate the gradient at a layer's output. Nothing passes between layers.

    Each layer has pairs of its own. With noise in all at once, those with the largest gradients
    would drown the others.
    """

    def __init__(self, stack: Stack, parameters: list[Tensor], samples: int, pairs: int) -> None:
        self._stack, self._parameters, self._samples = stack, parameters, samples
        trained = stack.trained()
        widths = [stack.blocks[i].layer.out_features for i in trained]
        self._shares = dict(zip(trained, shares(widths, pairs), strict=True))

    def cells_for_a_member(self) -> int:
        """The most that are held at once, with room for the loss."""
        first, *later = self._stack.blocks[min(self._shares) :]
        held = later if _fuses(first, later) else [first, *later]
        return 4 * self._samples * (max(block.layer.out_features for block in held) + 1)

    def prepare(self, x: Tensor) -> None:
        """The pass with no noise. It keeps what each product was given, and each layer gave."""
        values, self._inputs, self._scores = self._stack.rows(x), [], []
        self._masks = [block.draw_masks(len(x), x) for block in self._stack.blocks]
        for block, masks in zip(self._stack.blocks, self._masks, strict=True):
            self._inputs.append(given := list[Tensor]())
            for stage in block.stages():
                given.append(values)
                values = stage(values)
            if block.layer.bias is not None:
                values.view(len(x), -1).add_(block.layer.bias)
            self._scores.append(values.view(-1))
            if block is not self._stack.blocks[-1]:
                values = block.finish(block.activate(values.view(-1).clone()), masks)

    def _from_layer(self, first: int, noise: Noise) -> Tensor:
        (own, *later), (own_masks, *later_masks) = self._stack.blocks[first:], self._masks[first:]
        noisy, fused = (self._scores[first], noise, own.activation), _fuses(own, later)
        if not fused:
            values = own.finish(perturb.spread(*noisy), own_masks)
        for block, masks in zip(later, later_masks, strict=True):
            if fused and block is later[0]:
                scores = perturb.through(*noisy, block.layer.weight, block.layer.bias)
            else:
                scores = block.layer(values.view(-1, block.layer.in_features))
            values = block.finish(block.activate(scores).view(2, len(noise.pairs), -1), masks)
        return values

    def outputs(self, noise: Noise) -> Tensor:
        parts = []
        for i, share in self._shares.items():
            if pairs := range(
                max(share.start, noise.pairs.start), min(share.stop, noise.pairs.stop)
            ):
                parts.append(self._from_layer(i, noise._replace(pairs=pairs)))
        return torch.cat(parts, 1).view(2 * len(noise.pairs), self._samples, -1)

    def gradient(self, losses: Tensor, noise: Noise) -> Tensor:
        """Flat, from `losses (2, pairs, samples)`."""
        differences = (losses[0] - losses[1]).div_(noise.sigma)
        found: dict[Tensor, list[Tensor]] = defaultdict(list)
        for i, share in self._shares.items():
            block, inputs = self._stack.blocks[i], self._inputs[i]
            weights = differences[share.start : share.stop] / (2 * len(share) * self._samples)
            slopes = perturb.correlate(
                weights, block.layer.out_features, noise._replace(pairs=share)
            )
            if block.layer.bias is not None:
                found[block.layer.bias].append(slopes.sum(0))
            for stage, given in zip(block.stages()[::-1], inputs[::-1], strict=True):
                found[stage.parameter].append(stage.gradient(given, slopes))
                slopes = slopes if given is inputs[0] else stage.transposed()(slopes)
        parts = (
            found[parameter] or [torch.zeros_like(parameter)] for parameter in self._parameters
        )
        return torch.cat([sum(others, first).flatten() for first, *others in parts])
