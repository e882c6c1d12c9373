"""Call a user's loss for many members at once, or in turn where it does not allow that."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap
from torch.utils._pytree import tree_map_only

from warpfit.nn.nes.watching import Substitution

LossFunction = Callable[[Any, Any], Any]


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


class Loss:
    def __init__(self, function: LossFunction) -> None:
        self.function, self._refusal = function, Refusal()

    def _value(self, output: Any, y: Any, like: Tensor) -> Tensor:
        if (value := self.function(output, y)) is None:
            raise TypeError("loss_fn returned None, but must return a number or a tensor")
        return torch.as_tensor(value, dtype=like.dtype, device=like.device)

    def mean(self, output: Any, y: Any, like: Tensor) -> Tensor:
        return self._value(output, y, like).mean()

    def of_members(self, outputs: Any, y: Any, members: int, like: Tensor) -> Tensor:
        """The mean for each."""
        with self._refusal as batched:
            if batched:
                return vmap(self.mean, randomness="same")(outputs, y=y, like=like)
        each = (tree_map_only(Tensor, itemgetter(i), outputs) for i in range(members))
        return torch.stack([self.mean(output, y, like) for output in each])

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

    def reads(self, parameters: list[Tensor], output: Any, y: Any) -> bool:
        """Whether it uses any of them, as a penalty does."""
        with Substitution({p: p for p in parameters}) as substitution:
            self.mean(output, y, parameters[0])
        return substitution.used

    def is_by_sample(self, rows: Tensor, others: Tensor, y: Any) -> bool:
        """Whether it gives each of `rows` a value that `others` around them do not change."""
        if not (y is None or (isinstance(y, Tensor) and y.shape[:1] == rows.shape[:1])):
            return False
        with Refusal():
            alone = self.of_samples(rows[None].clone(), y)[0]
            among = self.of_samples(torch.stack([others, rows, others]), y)[1]
            rounding = 1e-6 * float(alone.nan_to_num(0, 0, 0).abs().max())
            return torch.allclose(alone, among, 1e-4, rounding, equal_nan=True)
        return False
