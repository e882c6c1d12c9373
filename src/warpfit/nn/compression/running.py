"""Forward passes that leave no trace, and how far a change moves their outputs."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpfit.nn.compression.batches import Batch, tensors_in
from warpfit.nn.compression.positions import spreading_positions
from warpfit.nn.factored import norm, widened
from warpfit.runtime.device import is_gpu

_BLOCK = 32  # rows of scores, which then stay in the cache
# What Hugging Face's models return beside their results.
_EXTRAS = "loss", "hidden_states", "attentions", "past_key_values"
Hook = Callable[[str, Tensor, Tensor], Tensor | None]  # of a layer's name, input and output


class Output(NamedTuple):
    rows: Tensor  # with no padding
    is_logits: bool  # by its name


@contextmanager
def hooked(network: nn.Module, names: Iterable[str], hook: Hook) -> Iterator[None]:
    def call(name: str, _: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Tensor | None:
        return hook(name, next(iter((*args, *kwargs.values()))), y)

    with ExitStack() as stack:
        for name in names:
            register = network.get_submodule(name).register_forward_hook
            stack.enter_context(register(partial(call, name), with_kwargs=True))
        yield


def outputs_for(network: nn.Module, batch: Batch) -> list[Output]:
    """The floats that it returns."""
    weight = next(parameter for parameter in network.parameters() if parameter.ndim > 1)
    device, dtype = weight.device, weight.dtype
    # Copies, since a network may change its input.
    call = batch.mapped(lambda x: x.to(device, dtype if x.is_floating_point() else None, copy=True))
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if is_gpu(device) else []))
        if "torch._dynamo" in sys.modules:  # compiled code would not see new hooks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if batch.spread:
            stack.enter_context(spreading_positions(network))
        output = network(*call.args, **call.kwargs)
    named = (
        {str(key): x for key, x in output.items()} if isinstance(output, Mapping) else {"": output}
    )
    extras = (*_EXTRAS, "last_hidden_state") if "logits" in named else _EXTRAS
    results = {name: x for name, x in named.items() if not name.endswith(extras)} or named
    return [
        Output(torch.atleast_2d(batch.without_padding(x)).flatten(0, -2), name.endswith("logits"))
        for name, value in results.items()
        for x in tensors_in(value)
        if x.is_floating_point()
    ]


class Reference:
    """A network's outputs for a few batches, to compare others with.

    Outputs that score a `vocabulary` are compared as probabilities, and others by least squares.
    """

    def __init__(self, network: nn.Module, batches: list[Batch], vocabulary: int | None) -> None:
        self.batches, self._vocabulary = batches, vocabulary
        self._outputs = [[self._compared(x) for x, _ in outputs_for(network, b)] for b in batches]

    def _compared(self, x: Tensor) -> Tensor:
        return widened(x).log_softmax(1) if x.shape[1] == self._vocabulary else widened(x)

    def divergence(
        self, network: nn.Module, names: Iterable[str], hook: Callable[..., Tensor | None]
    ) -> float:
        """The sum of each output's mean by rows. `hook` is a `Hook` that first takes the batch."""
        totals, rows = defaultdict[int, float](float), Counter[int]()
        for batch, outputs in zip(self.batches, self._outputs, strict=True):
            with hooked(network, names, partial(hook, batch)):
                found = outputs_for(network, batch)
            # A detector may give more or fewer boxes than before.
            for i, (old, (new, _)) in enumerate(zip(outputs, found, strict=False)):
                rows[i] += len(old)
                totals[i] += self._between(old, new) if old.shape == new.shape else len(old)
        return sum(total / max(rows[i], 1) for i, total in totals.items())

    def _between(self, old: Tensor, new: Tensor) -> float:
        """Summed over the rows."""
        if new.sum().isnan() and new.isnan().sum() > old.isnan().sum():  # as from an overflow
            return 1e3 * len(old)
        if old.shape[1] != self._vocabulary:
            gap, size = (norm(x.nan_to_num(0, 0, 0)) for x in (old - widened(new), old))
            return len(old) * (gap / (size or 1)) ** 2
        total = old.new_zeros(())
        for logs, scores in zip(old.split(_BLOCK), new.split(_BLOCK), strict=True):
            gaps = (logs - self._compared(scores)).nan_to_num_(0, 0, 0)  # words may be masked
            total += gaps.mul_(logs.exp()).sum()
        return float(total)
