"""Noise on the weights: the estimate, and a stack's members, which are never stored."""

from itertools import accumulate

from torch import Tensor

from warpfit.nn.nes.stack import Stack
from warpfit.ops import perturb
from warpfit.ops.perturb.noise import Noise


class OnWeights:
    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters, self._sizes = parameters, [p.numel() for p in parameters]
        self._starts = dict(zip(parameters, [0, *accumulate(self._sizes)], strict=False))

    def gradient(self, losses: Tensor, noise: Noise) -> Tensor:
        """Flat, from `losses (2, pairs, 1)`."""
        weights = (losses[0] - losses[1]).div_(losses.numel())
        return perturb.correlate(weights, len(noise.sigma), noise)[0].div_(noise.sigma)


class OnStackWeights(OnWeights):
    """All of the stack's parameters must be among those that are trained."""

    def __init__(self, stack: Stack, parameters: list[Tensor], samples: int) -> None:
        super().__init__(parameters)
        self._stack, self._samples = stack, samples

    def cells_for_a_member(self) -> int:
        """The most that are held at once, with room for the loss."""
        widest = max(block.layer.out_features for block in self._stack.blocks)
        widest = max(widest, self._stack.blocks[0].layer.in_features)
        matrices = 0 if perturb.has_kernels(self._parameters[0]) else 2 * max(self._sizes)
        return 4 * self._samples * widest + matrices

    def prepare(self, x: Tensor) -> None:
        self._rows = self._stack.rows(x).view(-1)
        self._masks = [block.draw_masks(len(x), x) for block in self._stack.blocks]

    def outputs(self, noise: Noise) -> Tensor:
        values = self._rows
        for block, masks in zip(self._stack.blocks, self._masks, strict=True):
            stages, bias = block.stages(), block.layer.bias
            biases = None if bias is None else perturb.spread(bias, noise.at(self._starts[bias]))
            for stage in stages:
                ending = (biases, block.activation) if stage is stages[-1] else (None, "identity")
                own = noise.at(self._starts[stage.parameter])
                values = perturb.product(values, stage.matrix, stage.after, own, *ending)
            values = block.finish(values, masks)
        return values.view(2 * len(noise.pairs), self._samples, -1)
