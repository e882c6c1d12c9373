"""A module's layers by name, and a copy of it in which some are replaced."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from inspect import isfunction
from typing import Any

from torch import Tensor, nn

from warpfit.nn.attention import SplitAttention, unfuse
from warpfit.nn.compression.rank_selection import Folding
from warpfit.nn.factored import Ranks, linear_on
from warpfit.nn.tucker_conv import TUCKER_CONVOLUTIONS, TuckerConv
from warpfit.nn.tucker_embedding import TiedHead, TuckerEmbedding
from warpfit.nn.tucker_linear import TuckerLinear
from warpfit.runtime.warning import warn

Factored = TuckerLinear | TuckerConv | TuckerEmbedding
PLAIN = nn.Linear, nn.Embedding, *TUCKER_CONVOLUTIONS
TUCKER = TuckerLinear, TuckerConv, TuckerEmbedding, TiedHead


def is_transposed_linear(layer: nn.Module) -> bool:
    """Hugging Face's `Conv1D`, as in GPT-2, is a linear layer whose weight is (in, out)."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def size_of(module: nn.Module, *, recurse: bool = True) -> int:
    return sum(parameter.numel() for parameter in module.parameters(recurse))


def blank(layer: Any, shapes: Folding, ranks: Ranks) -> Factored:
    """A layer to take the place of `layer`, with its weights still to be set."""
    if isinstance(layer, nn.Embedding):
        return TuckerEmbedding._like(layer, ranks[0])
    if shapes:
        return TuckerLinear._like(layer, *shapes, ranks)
    return TUCKER_CONVOLUTIONS[type(layer)]._like(layer, ranks)


def _save_pretrained(module: Any, *arguments: Any, **options: Any) -> Any:
    """Pickles of compressed models name this function."""
    warn(
        "from_pretrained knows nothing of compressed layers, and would fill them with random "
        "numbers. Open this model with warpfit.nn.restore(original, folder)"
    )
    # It refuses the second name of a tensor, unless that is one which it expects.
    parts = module.named_modules(remove_duplicate=False)
    first = dict(module.named_modules())
    repeats = {n for n, part in parts if isinstance(part, TuckerEmbedding) and n not in first}
    state = options.pop("state_dict", None) or module.state_dict()
    state = {key: x for key, x in state.items() if key.rpartition(".")[0] not in repeats}
    options.setdefault("save_original_format", False)  # which would rename the layers
    return type(module).save_pretrained(module, *arguments, state_dict=state, **options)


class Layers(dict[str, Any]):
    """Each linear, convolution, embedding or Tucker layer of a module.

    A transposed layer, and each projection of an attention, is an `nn.Linear` on the same memory.
    """

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise ValueError("the module has no weights yet. Load them, or call it once")
        self.module = module
        self.projections: dict[str, nn.Module] = {}
        inner: set[nn.Module] = set()
        part: Any
        for name, part in module.named_modules():
            # torch.compile's own wrapper is the one that knows how to copy its function.
            if isfunction(vars(part).get("forward")) and "_orig_mod" not in part._modules:
                raise ValueError(
                    f"the forward of {name or 'the module'} was replaced by a function, which a "
                    "copy would share. Compile or patch the copy instead"
                )
            if part in inner:
                continue
            if isinstance(part, nn.MultiheadAttention) and hasattr(part.out_proj, "weight"):
                split = dict(SplitAttention(part).named_modules(prefix=name))
                self.projections |= (projections := {n: split[n] for n in split if n != name})
                self.update(projections)
            elif is_transposed_linear(part):
                self[name] = linear_on(part.weight.T, part.bias)
            elif isinstance(part, (*PLAIN, *TUCKER, nn.modules.conv._ConvNd)):
                self[name] = part
            if isinstance(part, (*TUCKER, nn.MultiheadAttention)):
                inner.update(part.modules())
        self._ties = self._find_ties()
        self._paths: dict[nn.Module, list[str]] = {}
        for path, part in module.named_modules(remove_duplicate=False):
            self._paths.setdefault(part, []).append(path)

    def _find_ties(self) -> dict[str, list[str]]:
        users: dict[int, list[str]] = {}
        for kind in (nn.Embedding, nn.Linear):
            for name, layer in self.items():
                if isinstance(layer, kind) and "weight" in layer._parameters:
                    users.setdefault(id(layer.weight), []).append(name)
        ties = (names for names in users.values() if isinstance(self[names[0]], nn.Embedding))
        return {name: names for names in ties for name in names}

    def tied_with(self, name: str) -> list[str]:
        """An embedding and then all that share its weight, if `name` is one of them, or `name`."""
        return self._ties.get(name, [name])

    def is_plain(self, name: str) -> bool:
        """Whether it is a `Linear` or `Conv2d`, untied and outside PyTorch's encoder layers."""
        parent = self.module.get_submodule(name.rpartition(".")[0])
        is_fused = isinstance(parent, nn.TransformerEncoderLayer) or name in self._ties
        return type(self.owner(name)) in (nn.Linear, nn.Conv2d) and not is_fused

    def owner(self, name: str) -> nn.Module:
        """The part of the module that holds this layer's parameters."""
        path = name.rpartition(".")[0] if name in self.projections else name
        return self.module.get_submodule(path)

    def aliases(self, name: str) -> list[str]:
        """All the names of that layer, which may be in several places."""
        leaf = [name.rpartition(".")[2]] if name in self.projections else []
        return [".".join(filter(None, [path, *leaf])) for path in self._paths[self.owner(name)]]

    def with_ties(self, name: str, new: Any) -> dict[str, nn.Module]:
        """What replaces each layer of `tied_with(name)`, if `new` replaces the first."""
        first, *others = self.tied_with(name)
        return {first: new} | {
            other: new
            if isinstance(layer := self[other], nn.Embedding)
            else TiedHead(new, deepcopy(layer.bias))
            for other in others
        }

    def replaced(self, new: dict[str, Any], share: Sequence[str] = ()) -> nn.Module:
        """A copy of the module with `new` layers. The layers in `share` keep their parameters."""
        module = self.module
        # deepcopy takes these in place of copies. It refuses computed tensors, as pruning makes.
        copies: dict[int, Any] = {
            id(value): value.detach().clone()
            for part in module.modules()
            for value in (*vars(part).values(), *part.buffers(recurse=False))
            if isinstance(value, Tensor) and not value.is_leaf
        }
        copies |= {id(p): p for name in share for p in self.owner(name).parameters()}
        for name, layer in new.items():
            owner: Any = self.owner(name)
            layer.train(owner.training)
            if name in self.projections:
                if id(owner) not in copies:
                    split = SplitAttention(owner)
                    copies[id(owner)] = split if share else deepcopy(split)
                setattr(copies[id(owner)], name.rpartition(".")[2], layer)
            else:
                copies[id(owner)] = layer
            if isinstance(layer, TiedHead) and layer.bias is not None:
                copies[id(owner.bias)] = layer.bias
        copy, replaced = deepcopy(module, copies), set(new.values())
        for part in copy.modules():
            if share or not replaced.isdisjoint(part.modules()):
                unfuse(part)
                if not share and hasattr(type(part), "save_pretrained"):
                    vars(part)["save_pretrained"] = partial(_save_pretrained, part)
        return copy
