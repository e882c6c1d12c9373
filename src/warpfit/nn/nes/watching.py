"""Contexts that see what a user's module or loss does."""

from typing import Any, Self

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Allocations(TorchDispatchMode):
    """Adds up the bytes of all results, which is more than are held at once."""

    bytes = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            tensors = (x for x in tree_leaves(result) if isinstance(x, Tensor))
            self.bytes += sum(x.numel() * x.itemsize for x in tensors)
        return result


class Substitution(TorchFunctionMode):
    """Operations get other tensors in place of some, however those were reached."""

    def __init__(self, others: dict[Tensor, Tensor]) -> None:
        super().__init__()
        self._others, self.used = others, False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = args, kwargs or {}
        args, kwargs = tree_map_only(Tensor, lambda x: self._others.get(x, x), given)
        result = function(*args, **kwargs)
        # To ask for a shape or a device is no use of the values.
        if isinstance(result, Tensor) or function.__name__ != "__get__":
            self.used |= any(
                isinstance(x, Tensor) and x in self._others for x in tree_leaves(given)
            )
        return result


class KeptAttributes:
    """Undoes what a module sets on itself, which is a member's and may not outlive `vmap`."""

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
