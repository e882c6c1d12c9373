"""Call a user's loss for many members at once, or in turn where it does not allow that."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap
from torch.utils._pytree import tree_map_only

LossFunction = Callable[[Any, Any], Any]


class InTurn:
    """The members' outputs one by one, in place of a batch of them."""

    def __init__(self, outputs: Iterable[Any]) -> None:
        self.outputs = outputs


class Refusal:
    """Swallows and remembers an error in a batched call. It gives whether to try one.

    `vmap` refuses control flow, NumPy and much else, with errors of many types. The caller goes on
    to a plain loop, which raises a real error again.
    """

    _refused = False

    def __enter__(self) -> bool:
        return not self._refused

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        refusal = isinstance(error, Exception) and not isinstance(
            error, (MemoryError, torch.OutOfMemoryError)
        )
        self._refused |= refusal
        return refusal


def _each(outputs: Any, members: int) -> Iterator[Any]:
    if isinstance(outputs, InTurn):
        yield from outputs.outputs
    else:
        for i in range(members):
            yield tree_map_only(Tensor, lambda x, i=i: x[i], outputs)  # type: ignore[misc]


class Loss:
    def __init__(self, function: LossFunction) -> None:
        self.function, self._refusal = function, Refusal()

    def _value(self, output: Any, y: Any, like: Tensor) -> Tensor:
        if (value := self.function(output, y)) is None:
            raise TypeError("loss_fn returned None, but must return a number or a tensor")
        return torch.as_tensor(value, dtype=like.dtype, device=like.device)

    def of_members(self, outputs: Any, y: Any, members: int, like: Tensor) -> Tensor:
        """The mean for each."""
        with self._refusal as batched:
            if batched and not isinstance(outputs, InTurn):
                return vmap(lambda output: self._value(output, y, like).mean(), randomness="same")(
                    outputs
                )
        return torch.stack([self._value(o, y, like).mean() for o in _each(outputs, members)])

    def of_samples(self, outputs: Tensor, y: Tensor | None) -> Tensor:
        """`(members, samples)`, from one call on all their rows."""
        members, samples, _ = outputs.shape
        repeated = None if y is None else y.expand(members, *y.shape).flatten(0, 1)
        values = self._value(outputs.flatten(0, 1), repeated, outputs)
        if values.shape[:1] != (members * samples,):
            raise ValueError(f"loss_fn gave the shape {tuple(values.shape)}, not a value a sample")
        return (
            values.view(members, samples)
            if values.ndim == 1
            else values.reshape(members, samples, -1).mean(2)
        )

    def is_by_sample(self, output: Tensor, y: Any) -> bool:
        """Whether it gives each sample a value that does not depend on the others."""
        if not (y is None or (isinstance(y, Tensor) and y.shape[:1] == output.shape[:1])):
            return False
        self.function(output.clone(), y)  # a fault of its own must be seen
        other = output.flip(0) / 2 + output.mean()
        with Refusal():
            alone = self.of_samples(output[None].clone(), y)[0]
            together = self.of_samples(torch.stack([output, other]), y)[0]
            return bool(torch.isclose(alone, together, 1e-4, 1e-6, equal_nan=True).all())
        return False
