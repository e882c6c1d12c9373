"""`compress`: replace a module's layers by Tucker layers."""

import math
from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from inspect import isfunction
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from warpfit.data.inputs import checks
from warpfit.nn.compression.eligible import reasons_to_skip
from warpfit.nn.compression.rank_selection import Candidate, allocate_budget, candidates_for
from warpfit.nn.tucker_conv import TuckerConv2d
from warpfit.nn.tucker_linear import TuckerLinear
from warpfit.runtime.memory import working_on

_COLUMNS = "layer", "in_shape", "out_shape", "rank", "size", "new_size", "rel_error", "note"


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _candidates(name: str, layer: Any) -> list[Candidate]:
    if not layer.weight.isfinite().all():
        raise ValueError(f"the weight of layer {name!r} has NaN or infinity")
    if not layer.weight.numel():
        return [Candidate(0, 0, None, ())]
    with working_on(layer.weight.device):
        return candidates_for(layer.weight.detach(), getattr(layer, "groups", 1))


def _tucker_layer(layer: Any, candidate: Candidate) -> tuple[nn.Module, float]:
    """The new layer, and its relative error."""
    new: TuckerLinear | TuckerConv2d
    if candidate.shapes:
        new = TuckerLinear.from_linear(layer, *candidate.shapes, candidate.ranks)
    else:
        new = TuckerConv2d.from_conv(layer, candidate.ranks)
    with torch.no_grad(), working_on(layer.weight.device):
        weight, found = (w.detach().cpu().double() for w in (layer.weight, new.to_dense()))
    return new, float((found - weight).norm() / (weight.norm() or 1))


def _check(module: nn.Module, ratio: float) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
    if checks.non_negative(ratio, "ratio") < 1:
        raise ValueError(f"ratio is the old size over the new, so at least 1, not {ratio}")
    if any(nn.parameter.is_lazy(p) or p.is_meta for p in module.parameters()):
        raise ValueError("the module has no weights yet. Load them, or call it once")
    for name, part in module.named_modules():
        # torch.compile's own wrapper is the one that knows how to copy its function.
        if isfunction(vars(part).get("forward")) and "_orig_mod" not in part._modules:
            raise ValueError(
                f"the forward of {name or 'the module'} was replaced by a function, which a copy "
                "would share. Compress first, and then compile or patch the copy"
            )


def _main_reasons(module: nn.Module, notes: dict[str, str]) -> str:
    sizes: Counter[str] = Counter()
    for name, part in module.named_modules():
        if note := notes.get(name, f"{type(part).__name__} has no Tucker form"):
            sizes[note] += sum(p.numel() for p in part.parameters(recurse=False))
    return "".join(f". Left alone: {note}" for note, _ in (+sizes).most_common(3))


def compress(
    module: nn.Module, *, ratio: float, exclude: str | Iterable[str] = ()
) -> tuple[nn.Module, pd.DataFrame]:
    """Copy a network, with Tucker layers in place of its linear layers and 2-D convolutions.

    Each side of a linear layer stays whole or is folded to its squarest matrix. The ranks are
    chosen so that the parameters go where they keep the largest share of a weight's norm, so large
    layers are cut most. No data is used: **fine-tune the copy**. A dense MNIST network loses almost
    nothing at a ratio of 3, but ResNet-18 gives other answers at 2 until it is trained again.

    Parameters
    ----------
    module : torch.nn.Module
        The trained network, or a single layer. It is not changed.
    ratio : float
        The old number of parameters over the new, at least 1. With 3, the copy has at most a third
        as many. All parameters count, those of layers that are left alone too.
    exclude : str or iterable of str, default=()
        Layers to leave alone, or modules that hold them, named as in `module.named_modules()`.

    Returns
    -------
    smaller : torch.nn.Module
        The copy. It shares no parameter with `module`.
    table : pandas.DataFrame
        A row for each linear or convolution layer, with these columns:

        - `layer`: its name in the module.
        - `in_shape`, `out_shape`, `rank`: the new layer's arguments. A convolution has only a rank.
        - `size`, `new_size`: its parameters before and after.
        - `rel_error`: the relative error of its weight, in the Frobenius norm.
        - `note`: why it was left alone, or empty.

    Raises
    ------
    ValueError
        If `ratio` is out of reach; the message gives the highest that can be had. Also if a weight
        is not loaded or not finite, a name in `exclude` is unknown, or a `forward` has been
        replaced by a function.

    Notes
    -----
    A layer is left alone if it would not gain, shares its weight or bias, has hooks,
    parametrizations or state of its own, or is a subclass or another kind of convolution. So is one
    whose `weight` a parent reads, as PyTorch's attention and `TransformerEncoderLayer` do. That is
    seen from the code of the parent's `forward` and of the functions that it names. Any other read
    raises `AttributeError` in the copy: pass that layer's name in `exclude`.

    The ranks depend on the weights. To open a compressed network later, save it whole with
    `torch.save`, or build its layers from `table` and load its `state_dict`.

    See Also
    --------
    TuckerLinear.from_linear, TuckerConv2d.from_conv : Convert one layer, at ranks that you choose.

    References
    ----------
    Kim, Y.-D., Park, E., Yoo, S., Choi, T., Yang, L. and Shin, D. (2016). Compression of deep
    convolutional neural networks for fast and low power mobile applications. ICLR.
    https://arxiv.org/abs/1511.06530

    Examples
    --------
    The weight of this convolution has a low rank, so a quarter of the parameters lose nothing.

    >>> import torch
    >>> import warpfit as wf
    >>> _ = torch.manual_seed(0)
    >>> network = torch.nn.Sequential(torch.nn.Conv2d(16, 32, 3), torch.nn.ReLU())
    >>> network[0].weight.data = wf.nn.TuckerConv2d(16, 32, 3, rank=6).to_dense().detach()
    >>> smaller, table = wf.nn.compress(network, ratio=4)
    >>> type(smaller[0]).__name__, int(table["size"].sum()), bool(table["new_size"].sum() <= 1160)
    ('TuckerConv2d', 4640, True)
    >>> round(float(table["rel_error"].max()), 3)
    0.0
    """
    _check(module, ratio)
    excluded = [exclude] if isinstance(exclude, str) else list(exclude)
    notes, total = reasons_to_skip(module, excluded), _size(module)
    layers = {name: module.get_submodule(name) for name in notes}
    free = {name: _candidates(name, layers[name]) for name, note in notes.items() if not note}
    fixed = total - sum(candidates[-1].size for candidates in free.values())
    least = fixed + sum(candidates[0].size for candidates in free.values())
    if least > (allowed := math.floor(total / ratio)):
        reasons = _main_reasons(module, notes)
        raise ValueError(
            f"ratio={ratio} is out of reach: {fixed:,} of the {total:,} parameters cannot be "
            f"compressed, and the most is {math.floor(100 * total / least) / 100}{reasons}"
        )
    chosen = dict(zip(free, allocate_budget(allowed - fixed, [*free.values()]), strict=True))

    # deepcopy takes these in place of copies. It refuses computed tensors, such as pruned weights.
    copies: dict[int, Any] = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in (*vars(part).values(), *part.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    rows: list[tuple[Any, ...]] = []
    for name, layer in layers.items():
        if name in chosen and chosen[name].ranks:
            new, error = _tucker_layer(layer, candidate := chosen[name])
            copies[id(layer)], shapes = new, candidate.shapes or (None, None)
            rows.append((name, *shapes, candidate.ranks, _size(layer), _size(new), error, ""))
        else:
            note = notes[name] or "it would not gain enough"
            rows.append((name, None, None, None, _size(layer), _size(layer), 0.0, note))
    return deepcopy(module, copies), pd.DataFrame(rows, columns=[*_COLUMNS])
