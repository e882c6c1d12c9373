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
from warpfit.nn.compression.choices import Choice, choices_for, share_out
from warpfit.nn.compression.eligible import layers_and_obstacles
from warpfit.nn.tucker_conv import TuckerConv2d
from warpfit.nn.tucker_linear import TuckerLinear
from warpfit.runtime.memory import working_on

_COLUMNS = "layer", "in_shape", "out_shape", "rank", "size", "new_size", "rel_error", "note"


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _choices(name: str, layer: Any) -> list[Choice]:
    if not layer.weight.isfinite().all():
        raise ValueError(f"the weight of layer {name!r} has NaN or infinity")
    if not layer.weight.numel():
        return [Choice(0, 0, (), ())]
    with working_on(layer.weight.device):
        return choices_for(layer.weight.detach(), getattr(layer, "groups", 1))


def _replaced(layer: Any, choice: Choice) -> tuple[nn.Module, float]:
    """The new layer, and its relative error."""
    new: TuckerLinear | TuckerConv2d
    if choice.shapes:
        new = TuckerLinear.from_linear(layer, choice.shapes[0], choice.shapes[1], choice.ranks)
    else:
        new = TuckerConv2d.from_conv(layer, choice.ranks)
    with torch.no_grad(), working_on(layer.weight.device):
        weight, found = (
            w.detach().to("cpu", torch.float64) for w in (layer.weight, new.to_dense())
        )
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


def _obstacles(module: nn.Module, notes: dict[str, str]) -> str:
    sizes: Counter[str] = Counter()
    for name, part in module.named_modules():
        if note := notes.get(name, f"{type(part).__name__} has no Tucker form"):
            sizes[note] += sum(p.numel() for p in part.parameters(recurse=False))
    return "".join(f". Left alone: {note}" for note, _ in (+sizes).most_common(3))


def compress(
    module: nn.Module, *, ratio: float, exclude: str | Iterable[str] = ()
) -> tuple[nn.Module, pd.DataFrame]:
    """A copy of `module` with Tucker layers for its linear and convolution layers, and a table.

    Foldings and ranks are chosen to keep as much of each weight as the size allows. Fine-tune the
    copy afterwards. See docs/layers.md.

    Args:
        ratio: The least number of old parameters for each new one, over the whole module.
        exclude: Names of layers, or of parts that hold them, to leave alone.

    Returns:
        The copy, and a row for each layer: its shapes, rank, sizes and error, or a note of why
        it was left alone.
    """
    _check(module, ratio)
    excluded = [exclude] if isinstance(exclude, str) else list(exclude)
    notes, total = layers_and_obstacles(module, excluded), _size(module)
    layers = {name: module.get_submodule(name) for name in notes}
    free = {name: _choices(name, layers[name]) for name, note in notes.items() if not note}
    fixed = total - sum(choices[-1].size for choices in free.values())
    least = fixed + sum(choices[0].size for choices in free.values())
    if least > (allowed := math.floor(total / ratio)):
        reasons = _obstacles(module, notes)
        raise ValueError(
            f"ratio={ratio} is out of reach: {fixed:,} of the {total:,} parameters cannot be "
            f"compressed, and the most is {math.floor(100 * total / least) / 100}{reasons}"
        )
    chosen = dict(zip(free, share_out(allowed - fixed, [*free.values()]), strict=True))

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
            new, error = _replaced(layer, choice := chosen[name])
            copies[id(layer)], shapes = new, choice.shapes or (None, None)
            rows.append((name, *shapes, choice.ranks, _size(layer), _size(new), error, ""))
        else:
            note = notes[name] or "it would not gain enough"
            rows.append((name, None, None, None, _size(layer), _size(layer), 0.0, note))
    return deepcopy(module, copies), pd.DataFrame(rows, columns=[*_COLUMNS])
