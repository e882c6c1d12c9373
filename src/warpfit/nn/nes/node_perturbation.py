"""Node perturbation: noise on the outputs of a stack's layers, drawn anew for each sample."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from warpfit.nn.nes.batching import Loss
from warpfit.nn.nes.stack import Block, Stack
from warpfit.ops import perturb
from warpfit.ops.perturb.noise import Noise


def pairs_by_layer(widths: list[int], pairs: int) -> list[range]:
    """Each layer's antithetic pairs: at least one, and otherwise as the square root of its width.

    That gives the least sum of squared relative errors.
    """
    roots = np.sqrt([0, *widths]).cumsum()
    ends = np.arange(len(roots)) + (roots / roots[-1] * (pairs - len(widths))).round().astype(int)
    return [range(*ends) for ends in pairwise(ends.tolist())]


def _fuses(block: Block, later: list[Block]) -> bool:
    """Whether one kernel adds the noise to the block's output and applies the next layer."""
    layer = later[0].layer if later and not block.others else None
    return type(layer) is nn.Linear and perturb.fuses(layer.weight)


class NodePerturbation:
    """A sample's losses estimate the gradient at a layer's output. Nothing passes between layers.

    Each layer has pairs of its own. With noise in all at once, those with the largest gradients
    would drown the others.
    """

    def __init__(
        self, stack: Stack, parameters: list[Tensor], loss: Loss, samples: int, pairs: int
    ) -> None:
        self._stack, self._parameters, self._loss, self._samples = stack, parameters, loss, samples
        trained = stack.trained()
        widths = [stack.blocks[i].layer.out_features for i in trained]
        self._pairs_of = dict(zip(trained, pairs_by_layer(widths, pairs), strict=True))

    def elements_per_member(self) -> int:
        """At the peak, with room for the loss."""
        first, *later = self._stack.blocks[min(self._pairs_of) :]
        held = later if _fuses(first, later) else [first, *later]
        return 4 * self._samples * (max(block.layer.out_features for block in held) + 1)

    def prepare(self, x: Tensor) -> None:
        """The pass with no noise. It keeps each product's input and each layer's output."""
        values, self._inputs, self._preactivations = self._stack.rows(x), [], []
        self._masks = [block.draw_masks(len(x), x) for block in self._stack.blocks]
        for block, masks in zip(self._stack.blocks, self._masks, strict=True):
            self._inputs.append(given := list[Tensor]())
            for product in block.products():
                given.append(values)
                values = product(values)
            if block.layer.bias is not None:
                values.view(len(x), -1).add_(block.layer.bias)
            self._preactivations.append(values.view(-1))
            if block is not self._stack.blocks[-1]:
                values = block.apply_others(block.activate(values.view(-1).clone()), masks)

    def _with_noise_at(self, first: int, noise: Noise) -> Tensor:
        (own, *later), (own_masks, *later_masks) = self._stack.blocks[first:], self._masks[first:]
        noisy, fused = (self._preactivations[first], noise, own.activation), _fuses(own, later)
        if not fused:
            values = own.apply_others(perturb.spread(*noisy), own_masks)
        for block, masks in zip(later, later_masks, strict=True):
            if fused and block is later[0]:
                scores = perturb.through(*noisy, block.layer.weight, block.layer.bias)
            else:
                scores = block.layer(values.view(-1, block.layer.in_features))
            values = block.apply_others(block.activate(scores).view(2, len(noise.pairs), -1), masks)
        return values

    def members(self, noise: Noise) -> Tensor:
        """The outputs, `(members, samples, features)`."""
        parts, chunk = [], noise.pairs
        for i, share in self._pairs_of.items():
            if pairs := range(max(share.start, chunk.start), min(share.stop, chunk.stop)):
                parts.append(self._with_noise_at(i, noise._replace(pairs=pairs)))
        return torch.cat(parts, 1).view(2 * len(noise.pairs), self._samples, -1)

    def losses(self, outputs: Tensor, y: Tensor | None) -> Tensor:
        return self._loss.per_sample(outputs, y)

    def gradient(self, losses: Tensor, noise: Noise) -> Tensor:
        """The estimate as one vector, from `losses (2, pairs, samples)`."""
        differences = (losses[0] - losses[1]).div_(noise.sigma)
        terms: dict[Tensor, list[Tensor]] = defaultdict(list)
        for i, share in self._pairs_of.items():
            block, inputs = self._stack.blocks[i], self._inputs[i]
            weights = differences[share.start : share.stop] / (2 * len(share) * self._samples)
            grad = perturb.correlate(weights, block.layer.out_features, noise._replace(pairs=share))
            if block.layer.bias is not None:
                terms[block.layer.bias].append(grad.sum(0))
            for product, given in zip(block.products()[::-1], inputs[::-1], strict=True):
                terms[product.parameter].append(product.gradient(given, grad))
                grad = grad if given is inputs[0] else product.transposed()(grad)
        parts = (terms[p] or [torch.zeros_like(p)] for p in self._parameters)
        return torch.cat([sum(others, first).flatten() for first, *others in parts])
