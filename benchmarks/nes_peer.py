"""Both NES estimators in batched PyTorch, for a dense or Tucker layer, ReLU and a dense layer."""

import torch
from torch.nn.functional import cross_entropy, linear


def first_layer(x, weight, bias, *factors):
    """Parameters may have a leading axis of members."""
    if factors:
        a, b, c, d = factors
        x = torch.einsum("smn,...nj->...smj", x.view(len(x), a.shape[-2], -1), b)
        x = torch.einsum("...smj,...mi->...sij", x, a)
        x = torch.einsum("...sij,...klij->...skl", x, weight)
        x = torch.einsum("...skl,...pk->...spl", x, c)
        return torch.einsum("...spl,...ql->...spq", x, d).flatten(-2) + bias.unsqueeze(-2)
    return torch.einsum("si,...oi->...so", x, weight) + bias.unsqueeze(-2)


def parameters_of(network):
    own = dict(network[0].named_parameters())
    return [own.pop("core" if "core" in own else "weight"), own.pop("bias"), *own.values()]


def differences(logits, y):
    """`(pairs, samples)`, from the members that added their noise and then those that took it."""
    labels = y.expand(len(logits), -1).flatten()
    up, down = cross_entropy(logits.flatten(0, 1), labels, reduction="none").view(2, -1, len(y))
    return up - down


def opposites(centre, z, sigma):
    both = z.new_empty(2, *z.shape)
    torch.add(centre, z, alpha=sigma, out=both[0])
    torch.sub(centre, z, alpha=sigma, out=both[1])
    return both.flatten(0, 1)


def on_outputs(network, x, y, shares, sigma):
    """`shares` are the pairs of the two layers. Autograd goes no further than one layer."""
    last = network[2]
    scores = first_layer(x, *parameters_of(network))
    logits = last(scores.detach().relu())
    slopes = []
    with torch.no_grad():
        for centre, pairs in zip((scores, logits), shares, strict=True):
            z = torch.randn(pairs, *centre.shape, device=x.device)
            noisy = opposites(centre, z, sigma)
            noisy = linear(noisy.relu_(), last.weight, last.bias) if centre is scores else noisy
            weights = differences(noisy, y) / (2 * pairs * sigma * len(x))
            slopes.append(torch.einsum("ps,psw->sw", weights, z))
    network.zero_grad()
    with torch.autograd.set_multithreading_enabled(False):  # which is quicker for so little
        torch.autograd.backward([scores, logits], slopes)


@torch.no_grad()
def on_weights(network, x, y, shares, sigma):
    parameters, pairs = [*parameters_of(network), *network[2].parameters()], sum(shares)
    noise = [torch.randn(pairs, *p.shape, device=x.device) for p in parameters]
    *first, weight, bias = (opposites(p, z, sigma) for p, z in zip(parameters, noise, strict=True))
    logits = torch.baddbmm(bias[:, None], first_layer(x, *first).relu_(), weight.mT)
    weights = differences(logits, y).mean(1) / (2 * pairs * sigma)
    for parameter, z in zip(parameters, noise, strict=True):
        parameter.grad = torch.tensordot(weights, z, 1)
