"""Context managers that observe or intercept what a user's module or loss does."""

from typing import Any, Self

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors_in(tree: Any) -> list[Tensor]:
    leaves = [tree] if isinstance(tree, Tensor) else tree_leaves(tree)  # the usual case is quicker
    return [x for x in leaves if isinstance(x, Tensor)]


class AllocationCounter(TorchDispatchMode):
    """Adds up the bytes of all results, which is more than are held at once."""

    bytes = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.bytes += sum(x.numel() * x.itemsize for x in tensors_in(result))
        return result


class TensorSubstitution(TorchFunctionMode):
    """Replaces tensors in the arguments of every torch function, and notes whether one was used."""

    def __init__(self, replacements: dict[Tensor, Tensor]) -> None:
        super().__init__()
        self._replacements, self.used = replacements, False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = args, kwargs or {}
        args, kwargs = tree_map_only(Tensor, lambda x: self._replacements.get(x, x), given)
        result = function(*args, **kwargs)
        # To ask for a shape or a device is no use of the values.
        if isinstance(result, Tensor) or function.__name__ != "__get__":
            self.used |= any(x in self._replacements for x in tensors_in(given))
        return result


class AttributeRestorer:
    """Undoes the attributes that a `forward` sets: a member's tensors must not outlive `vmap`."""

    def __init__(self, module: nn.Module) -> None:
        self._before = [(vars(part), dict(vars(part))) for part in module.modules()]
        self.changed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for now, before in self._before:
            if now.keys() != before.keys() or any(now[name] is not before[name] for name in now):
                self.changed = True
                now.clear()
                now.update(before)
