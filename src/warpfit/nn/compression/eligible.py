"""Which layers can be replaced without changing how a module works."""

import dis
import inspect
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from itertools import chain, pairwise
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from warpfit.nn.compression.layers import PLAIN, TUCKER, Layers, is_transposed_linear
from warpfit.nn.hooks import has_hooks

# These read weights only in paths that the copy does not take.
_UNFUSED = {
    kind.forward
    for kind in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
}
_WEIGHTS = "weight", "in_proj_weight"


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _code_reached_by_forward(kind: type) -> list[CodeType]:
    """The code of `forward`, and of the methods, properties and functions that it reaches."""
    found: dict[FunctionType, list[CodeType]] = {}
    waiting: list[tuple[str, dict]] = [("forward", {})]
    while waiting:
        name, scope = waiting.pop()
        for member in (scope.get(name), *(vars(base).get(name) for base in kind.__mro__)):
            if isinstance(member, property):
                member = member.fget
            if not isinstance(member, (FunctionType, staticmethod)) or member in _UNFUSED:
                continue
            if isinstance(member := inspect.unwrap(member), FunctionType) and member not in found:
                found[member] = list(_nested(member.__code__))
                waiting += [(n, member.__globals__) for c in found[member] for n in c.co_names]
    return list(chain(*found.values()))


@cache
def _weights_read(kind: type) -> tuple[set[str], set[str]]:
    """The names in `name.weight`, and those of children under which any weight may be read.

    This comes from the bytecode, since data may not reach every branch. Where that does not show
    whose weight it is, as for a loop variable, all the children that it names are suspect.
    """
    codes, named, unclear = _code_reached_by_forward(kind), set(), False
    for code in codes:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for owner, step in pairwise(steps):
            if step.argval not in _WEIGHTS or step.opname not in ("LOAD_ATTR", "LOAD_CONST"):
                continue
            if owner.opname == "LOAD_ATTR":
                named.add(owner.argval)
            elif step.opname == "LOAD_ATTR":
                loaded = owner.argval[-1] if isinstance(owner.argval, tuple) else owner.argval
                unclear |= loaded != "self"
    return named, {name for code in codes for name in code.co_names} if unclear else set()


def _read_by_parents(module: nn.Module) -> set[nn.Module]:
    read = set()
    for parent in module.modules():
        kind: type = type(parent)
        named, suspect = _weights_read(kind)
        if suspect and isinstance(parent, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
            suspect = set(parent._modules)  # it reaches them with no name
        for path, layer in parent.named_modules(remove_duplicate=False) if named | suspect else ():
            if path.rpartition(".")[2] in named or path.partition(".")[0] in suspect:
                read.add(layer)
    return read


def _excluded(layers: Layers, patterns: list[str]) -> set[nn.Module]:
    parts = dict(layers.module.named_modules(remove_duplicate=False)) | layers.projections
    excluded: set[nn.Module] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"exclude takes names or patterns, not a {type(pattern).__name__}")
        names = [pattern] if pattern in parts else [n for n in parts if fnmatchcase(n, pattern)]
        if not names:
            raise ValueError(
                "exclude takes names from module.named_modules(), or patterns such as '*.attn', "
                f"but nothing matches {[pattern]}"
            )
        excluded.update(*(parts[name].modules() for name in names))
    return excluded


def _own_reason(layer: Any) -> str:
    """What rules out a layer or an attention module, wherever it is."""
    if has_hooks(layer) or nn.utils.parametrize.is_parametrized(layer):
        return "it has hooks or parametrizations"
    if type(layer) not in (*PLAIN, nn.MultiheadAttention) and not is_transposed_linear(layer):
        is_subclass = isinstance(layer, (*PLAIN, nn.MultiheadAttention))
        return (
            f"a {type(layer).__name__} {'is a subclass' if is_subclass else 'has no Tucker form'}"
        )
    if isinstance(layer, nn.MultiheadAttention):
        if layer.bias_k is not None or layer.add_zero_attn:
            return "its attention adds a key"
        if type(layer.out_proj).forward is not nn.Linear.forward or layer.out_proj._modules:
            return "its attention has been altered"
    elif isinstance(layer, nn.Embedding) and (
        layer.max_norm is not None or layer.scale_grad_by_freq or layer.sparse
    ):
        return "it has max_norm, scale_grad_by_freq or sparse"
    keys = set() if isinstance(layer, nn.MultiheadAttention) else set(layer.state_dict())
    if layer._buffers or keys - {"weight", "bias"}:
        return "it has state of its own"
    if not all(p.numel() for p in layer.parameters()):
        return "it is empty"
    return "" if all(p.is_floating_point() for p in layer.parameters()) else "it is not real"


def reasons_to_skip(layers: Layers, exclude: list[str]) -> dict[str, str]:
    """For each of the layers, why it must stay, or ""."""
    excluded, read = _excluded(layers, exclude), _read_by_parents(layers.module)
    uses = Counter(
        tensor.data_ptr()
        for m in layers.module.modules()
        for tensor in chain(m._parameters.values(), m._buffers.values())
        if tensor is not None and tensor.layout == torch.strided
    )

    def reason(name: str) -> str:
        owner: Any = layers.owner(name)
        if isinstance(owner, TUCKER):
            return "it is a Tucker layer already"
        if owner in excluded or layers[name] in excluded:
            return "it is excluded"
        if not read.isdisjoint(owner.modules()):
            return "a parent reads its weight"
        if found := _own_reason(owner):
            return found
        users = len(layers.tied_with(name))
        # A tied head keeps its bias, so others may hold that too.
        changed = [owner.weight] if users > 1 else owner.parameters()
        shared = any(uses[parameter.data_ptr()] > users for parameter in changed)
        return "its weight or bias is shared" if shared else ""

    notes = {name: reason(name) for name in layers}
    return {
        name: note
        or next(
            (f"it is tied to {n}, where {notes[n]}" for n in layers.tied_with(name) if notes[n]), ""
        )
        for name, note in notes.items()
    }
