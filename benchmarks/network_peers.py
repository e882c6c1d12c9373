"""Training steps in plain PyTorch. Each works on one fixed batch, so it gathers no rows."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


def _stepper(parameters, loss, optimiser, **options):
    optimiser = optimiser(parameters, **options)

    def step():
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()

    return step


def sequential(widths, device):
    parts = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*parts[:-1]).to(device)


def mlp_step(widths, batch, device, *, fused):
    model = sequential(widths, device)
    x = torch.rand(batch, widths[0], device=device)
    y = torch.randint(widths[-1], (batch,), device=device)

    def loss():
        return functional.cross_entropy(model(x), y)

    kind = {"fused": True} if fused else {"foreach": True}
    return _stepper(model.parameters(), loss, torch.optim.SGD, lr=1e-3, momentum=0.9, **kind)


def sparse_mlp_fit(x, y, hidden, batch, epochs, device):
    """A whole fit by fused Adam from SciPy's CSR. Its batches are cut once, and not shuffled."""
    top = sequential((hidden, int(y.max()) + 1), device)
    weights = nn.Parameter(0.01 * torch.randn(x.shape[1], hidden, device=device))
    bias = nn.Parameter(torch.zeros(hidden, device=device))
    optimiser = torch.optim.Adam([weights, bias, *top.parameters()], fused=True)

    def placed(part):
        arrays = part.indptr, part.indices, part.data.astype("float32")
        return torch.sparse_csr_tensor(*arrays, part.shape, device=device, check_invariants=False)

    inputs = [placed(x[first : first + batch]) for first in range(0, len(y), batch)]
    labels = torch.tensor(y, device=device).split(batch)
    for _ in range(epochs):
        for rows, expected in zip(inputs, labels, strict=True):
            optimiser.zero_grad()
            units = (torch.sparse.mm(rows, weights) + bias).relu_()
            functional.cross_entropy(top(units), expected).backward()
            optimiser.step()
    return weights.numpy(force=True)


def rbm_step(visible, hidden, batch, device):
    """CD-1 without momentum, whose update is two in-place products."""
    w = 0.01 * torch.randn(hidden, visible, device=device)
    a, b = w.new_zeros(visible), w.new_zeros(hidden)
    data, rate = torch.rand(batch, visible, device=device), 0.01 / batch

    def step():
        seen = torch.addmm(b, data, w.T).sigmoid_()
        dream = torch.addmm(a, seen.bernoulli(), w).sigmoid_()
        dreamt = torch.addmm(b, dream, w.T).sigmoid_()
        w.addmm_(seen.T, data, alpha=rate).addmm_(dreamt.T, dream, alpha=-rate)
        a.add_((data - dream).sum(0), alpha=rate)
        b.add_((seen - dreamt).sum(0), alpha=rate)

    return step


def autoencoder_step(visible, hidden, batch, device, *, tied, fused):
    encoder, decoder = nn.Linear(visible, hidden).to(device), nn.Linear(hidden, visible).to(device)
    x = torch.rand(batch, visible, device=device)

    def loss():
        code = encoder(functional.dropout(x, 0.3)).sigmoid()
        scores = functional.linear(code, encoder.weight.T if tied else decoder.weight, decoder.bias)
        return functional.binary_cross_entropy_with_logits(scores, x)

    parameters = [*encoder.parameters(), *([decoder.bias] if tied else decoder.parameters())]
    kind = {"fused": True} if fused else {"foreach": True}
    return _stepper(parameters, loss, torch.optim.SGD, lr=1e-3, momentum=0.9, **kind)
