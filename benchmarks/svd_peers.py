"""Truncated and whitened SVD of a network's layers, each cut by the same share.

The copy holds the products of the factors, so it gives their outputs but not their speed.
"""

import copy
from functools import partial

import torch
from torch import nn


def _matrix(layer):
    """A view with a column for each input."""
    return layer.weight.T if type(layer).__name__ == "Conv1D" else layer.weight.flatten(1)


def _layers(model):
    kinds = nn.Linear, nn.Conv2d, nn.Embedding
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, kinds) or type(layer).__name__ == "Conv1D"
    }


def second_moments(model, batches):
    """Of each layer's inputs, less the padding. An embedding's is diagonal: its counts."""
    sums = {}

    def add(name, mask, layer, inputs):
        x = inputs[0]
        if isinstance(layer, nn.Conv2d):
            x = nn.functional.unfold(x, layer.kernel_size, 1, layer.padding, layer.stride).mT
        elif mask is not None and x.shape[:2] == mask.shape:
            x = x[mask.bool()]
        if isinstance(layer, nn.Embedding):
            term = x.flatten().bincount(minlength=len(layer.weight))
        else:
            term = x.flatten(0, -2).T @ x.flatten(0, -2)
        sums[name] = sums.get(name, 0) + term.double()

    for batch in batches:
        hooks = [
            layer.register_forward_pre_hook(partial(add, name, batch.get("attention_mask")))
            for name, layer in _layers(model).items()
        ]
        model(**batch)
        for hook in hooks:
            hook.remove()
    return sums


def _root(moment, damping):
    return torch.linalg.cholesky(
        moment + damping * moment.diag().mean() * torch.eye(len(moment)).to(moment)
    )


def _truncated(weight, rank, root, row_scales):
    whitened = weight.double() * row_scales
    whitened = whitened if root is None else whitened @ root
    if len(weight) <= weight.shape[1]:
        left = torch.linalg.eigh(whitened @ whitened.T)[1][:, -rank:]
        return left @ (left.T @ (weight.double() * row_scales)) / row_scales
    right = torch.linalg.eigh(whitened.T @ whitened)[1][:, -rank:]
    return whitened @ right @ (right.T if root is None else right.T @ root.inverse()) / row_scales


def by_svd(model, ratio, *, embeddings, moments=None, damping=0.01):
    """With `moments` it is whitened. None if the layers that it may cut are too few."""
    model = copy.deepcopy(model)
    layers = _layers(model)
    users = {}
    for name, layer in layers.items():
        users.setdefault(layer.weight, []).append(name)
    cut = [n for n in users.values() if embeddings or not isinstance(layers[n[0]], nn.Embedding)]
    total = sum(p.numel() for p in model.parameters())
    share = 1 - total * (1 - 1 / ratio) / sum(layers[names[0]].weight.numel() for names in cut)
    if share <= 0:
        return None
    for names in cut:
        weight, root, row_scales = _matrix(layers[names[0]]), None, 1
        if (rank := int(share * weight.numel() / sum(weight.shape))) == 0 or len(weight) <= 2:
            continue  # a head of two classes costs next to nothing
        for moment in (moments[name] for name in names) if moments else ():
            if moment.ndim == 1:
                row_scales = (moment + damping * moment.mean()).sqrt()[:, None]
            else:
                root = _root(moment, damping)
        weight.copy_(_truncated(weight, rank, root, row_scales))
    return model
