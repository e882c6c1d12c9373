"""Which layers can be replaced without changing how a module works."""

import dis
import inspect
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import chain, pairwise
from types import CodeType, FunctionType

import torch
from torch import nn

from warpfit.nn.hooks import has_hooks
from warpfit.nn.tucker_conv import TuckerConv2d
from warpfit.nn.tucker_linear import TuckerLinear

_TUCKER = TuckerLinear, TuckerConv2d
_LISTED = nn.Linear, nn.modules.conv._ConvNd, *_TUCKER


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
            if not isinstance(member, (FunctionType, staticmethod)):
                continue
            if isinstance(member := inspect.unwrap(member), FunctionType) and member not in found:
                found[member] = list(_nested(member.__code__))
                waiting += [(n, member.__globals__) for c in found[member] for n in c.co_names]
    return list(chain(*found.values()))


@cache
def _weights_read(kind: type) -> tuple[set[str], set[str]]:
    """The names in `name.weight`, and those of children under which any weight may be read.

    No example input is at hand, so this comes from the bytecode. Where that does not show whose
    weight it is, as for a loop variable, all the children that it names are suspect.
    """
    codes, named, unclear = _code_reached_by_forward(kind), set(), False
    for code in codes:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for owner, step in pairwise(steps):
            if step.argval != "weight" or step.opname not in ("LOAD_ATTR", "LOAD_CONST"):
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


def reasons_to_skip(module: nn.Module, exclude: list[str]) -> dict[str, str]:
    """The name of each linear or convolution layer, and why it must stay, or ""."""
    parts = dict(module.named_modules(remove_duplicate=False))
    if unknown := [name for name in exclude if name not in parts]:
        raise ValueError(f"exclude takes names from module.named_modules(), but has {unknown}")
    excluded = {layer for name in exclude for layer in parts[name].modules()}
    read = _read_by_parents(module)
    inner = {p for m in module.modules() if isinstance(m, _TUCKER) for p in m.children()}
    uses = Counter(
        tensor.data_ptr()
        for m in module.modules()
        for tensor in chain(m._parameters.values(), m._buffers.values())
        if tensor is not None and tensor.layout == torch.strided
    )

    def reason(layer: nn.Module) -> str:
        if isinstance(layer, _TUCKER):
            return "it is a Tucker layer already"
        if layer in excluded:
            return "it is excluded"
        if layer in read:
            return "a parent reads its weight"
        if has_hooks(layer) or nn.utils.parametrize.is_parametrized(layer):
            return "it has hooks or parametrizations"
        if type(layer) not in (nn.Linear, nn.Conv2d):
            return f"a {type(layer).__name__} has no Tucker form"
        if any(uses[parameter.data_ptr()] > 1 for parameter in layer.parameters()):
            return "its weight or bias is shared"
        if layer._buffers or set(layer.state_dict()) - {"weight", "bias"}:
            return "it has state of its own"
        return "" if all(p.is_floating_point() for p in layer.parameters()) else "it is not real"

    listed = (pair for pair in module.named_modules() if isinstance(pair[1], _LISTED))
    return {name: reason(layer) for name, layer in listed if layer not in inner}
