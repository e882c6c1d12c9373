"""Call a user's loss for many members at once, or in turn where it does not allow that."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap
from torch.utils._pytree import tree_map_only

from warpfit.nn.nes.tracing import TensorSubstitution

LossFunction = Callable[[Any, Any], Any]


class Refusal:
    """Suppresses and remembers the failure of a vectorised call. Entering says whether to try one.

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
    """The user's `loss_fn`. Its values take the type and device of `like`."""

    def __init__(self, function: LossFunction) -> None:
        self.function, self._refusal = function, Refusal()

    def _value(self, output: Any, y: Any, like: Tensor) -> Tensor:
        if (value := self.function(output, y)) is None:
            raise TypeError("loss_fn returned None, but must return a number or a tensor")
        return torch.as_tensor(value, dtype=like.dtype, device=like.device)

    def mean(self, output: Any, y: Any, like: Tensor) -> Tensor:
        return self._value(output, y, like).mean()

    def per_member(self, outputs: Any, y: Any, like: Tensor) -> Tensor:
        """The mean loss of each member. `like` has a row for each."""
        with self._refusal as batched:
            if batched:
                return vmap(self.mean, randomness="same")(outputs, y=y, like=like)
        each = (tree_map_only(Tensor, itemgetter(i), outputs) for i in range(len(like)))
        return torch.stack([self.mean(output, y, like) for output in each])

    def per_sample(self, outputs: Tensor, y: Tensor | None) -> Tensor:
        """`(members, samples)`, from one call on all their rows."""
        members, samples, _ = outputs.shape
        repeated = None if y is None else y.expand(members, *y.shape).flatten(0, 1)
        values = self._value(outputs.flatten(0, 1), repeated, outputs)
        if values.shape[:1] != (members * samples,):
            raise ValueError(f"loss_fn gave the shape {tuple(values.shape)}, not a value a sample")
        values = values.reshape(members, samples, -1)
        return values[..., 0] if values.shape[2] == 1 else values.mean(2)

    def reads(self, parameters: list[Tensor], output: Any, y: Any) -> bool:
        """Whether the loss uses any of the parameters, as a penalty does."""
        with TensorSubstitution({p: p for p in parameters}) as substitution:
            self.mean(output, y, parameters[0])
        return substitution.used

    def is_separable(self, rows: Tensor, others: Tensor, y: Any) -> bool:
        """Whether it gives each of `rows` a value that `others` around them do not change."""
        if not (y is None or (isinstance(y, Tensor) and y.shape[:1] == rows.shape[:1])):
            return False
        with Refusal():
            alone = self.per_sample(rows[None].clone(), y)[0]
            among = self.per_sample(torch.stack([others, rows, others]), y)[1]
            rounding = 1e-6 * float(alone.nan_to_num(0, 0, 0).abs().max())
            return torch.allclose(alone, among, 1e-4, rounding, equal_nan=True)
        return False
