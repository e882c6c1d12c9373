"""An epoch of Multiple Back-Propagation in plain PyTorch, with no step that waits for the host."""

import math

import torch

through_sigmoid = torch.ops.aten.sigmoid_backward


class Epoch:
    """One selective hidden layer. Several networks use `bmm`.

    The main and space weights are one matrix, and all weights one vector, so that each rule is one
    operation.
    """

    def __init__(self, x, targets, width, networks=None):
        lead, outputs = () if networks is None else (networks,), targets.shape[1]
        self.x, self.targets = torch.cat([x, torch.ones_like(x[:, :1])], 1), targets
        self.x = self.x.expand(*lead, -1, -1)
        self.shapes = [(x.shape[1] + 1, 2 * width), (width, outputs), (1, outputs)]
        self.weights = x.new_empty(*lead, sum(map(math.prod, self.shapes))).uniform_(-1, 1)
        self.gradient, self.velocity, self.last, self.saved, self.saved_gradient = (
            torch.zeros_like(self.weights) for _ in range(5)
        )
        self.step, self.best = torch.full_like(self.weights, 0.7), x.new_full((*lead, 1), math.inf)
        self.multiply_add = torch.addmm if networks is None else torch.baddbmm

    def parts(self, flat):
        pieces = flat.split([*map(math.prod, self.shapes)], -1)
        return [
            piece.unflatten(-1, shape) for piece, shape in zip(pieces, self.shapes, strict=True)
        ]

    def loss_and_gradient(self):
        (first, second, bias), gradients = self.parts(self.weights), self.parts(self.gradient)
        both = (self.x @ first).sigmoid_()
        activations, importances = both.chunk(2, -1)
        units = activations * importances
        outputs = self.multiply_add(bias, units, second).sigmoid_()
        errors = outputs - self.targets
        deltas = through_sigmoid(errors, outputs)
        # Both halves' deltas are the arriving gradient times the unit, times 1 less the half.
        shared, halves = (deltas @ second.mT).mul_(units).unsqueeze(-2), both.unflatten(-1, (2, -1))
        below = torch.addcmul(shared, shared, halves, value=-1).flatten(-2)
        torch.matmul(self.x.mT, below, out=gradients[0])
        torch.matmul(units.mT, deltas, out=gradients[1])
        torch.sum(deltas, -2, keepdim=True, out=gradients[2])
        return torch.linalg.vector_norm(errors, dim=(-2, -1))[..., None], self.gradient.div_(
            len(self.targets)
        )

    def __call__(self):
        error, gradient = self.loss_and_gradient()
        improved, fine = error < self.best, error < 1.001 * self.best
        torch.fmin(self.best, error, out=self.best)
        torch.where(improved, self.weights, self.saved, out=self.saved)
        torch.where(improved, gradient, self.saved_gradient, out=self.saved_gradient)
        torch.where(fine, self.weights, self.saved, out=self.weights)
        kept = self.last.mul_(gradient) > 0
        torch.where(fine, gradient, self.saved_gradient, out=self.last)
        self.step.mul_(torch.where(fine, kept.mul(0.4).add_(0.8), 0.4)).clamp_(1e-6, 10)
        self.velocity.mul_(fine * 0.7).sub_(self.last)
        self.weights.addcmul_(self.step, self.velocity)
