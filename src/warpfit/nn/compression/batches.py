"""A user's batches, as the arguments of their network."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from warpfit.nn.attention import SplitAttention

# Hugging Face's mark the real positions, and PyTorch's the padding.
_MASKS = {
    "attention_mask": False,
    "decoder_attention_mask": False,
    "src_key_padding_mask": True,
    "tgt_key_padding_mask": True,
}


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, (Tensor, np.ndarray)):
        return change(value if isinstance(value, Tensor) else torch.from_numpy(value.copy()))
    if isinstance(value, Mapping):
        return {key: _mapped(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(change, item) for item in value)
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif is_dataclass(value):
        yield from tensors_in(vars(value))


@dataclass
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    batch_first: bool  # as PyTorch's attention has it
    spread: bool = False  # whether it is to be run with its positions moved apart

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(self, args=_mapped(change, self.args), kwargs=_mapped(change, self.kwargs))

    @property
    def samples(self) -> int:
        return next((len(x) for x in tensors_in(self) if x.ndim), 1)

    @property
    def nbytes(self) -> int:
        return sum(x.numel() * x.itemsize for x in tensors_in(self))

    def part(self, samples: slice) -> "Batch":
        """If samples are along the first axis."""
        return self.mapped(lambda x: x[samples] if x.shape[:1] == (self.samples,) else x)

    def without_padding(self, x: Tensor) -> Tensor:
        """Of indices, or of floats whose last axis is their features.

        A mask goes by its shape. Where an encoder's and a decoder's both fit, a position is kept
        if either has it.
        """
        positions, real = x.shape[:-1] if x.is_floating_point() else x.shape, None
        for name, marks_padding in _MASKS.items():
            if isinstance(mask := self.kwargs.get(name), Tensor) and mask.ndim == 2:
                mask = mask.T if marks_padding and not self.batch_first else mask
                if mask.shape == positions:
                    mask = mask.to(x.device, torch.bool) != marks_padding
                    real = mask if real is None else real | mask
        return x if real is None else x[real]


def _most_positional(network: Any) -> int | None:
    network = getattr(network, "_orig_mod", network)
    if isinstance(network, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        network = network.module
    parameters = inspect.signature(network.forward).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return None
    return sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)


def batches_of(data: Any, network: nn.Module) -> Iterator[Batch]:
    """Of a tuple, only what `forward` has a place for. That leaves out a DataLoader's labels."""
    most = _most_positional(network)
    attentions = (
        m for m in network.modules() if isinstance(m, (nn.MultiheadAttention, SplitAttention))
    )
    batch_first = all(attention.batch_first for attention in attentions)
    for item in data:
        if isinstance(item, Mapping):
            batch = Batch((), dict(item), batch_first)
        else:
            arguments = tuple(item[:most]) if isinstance(item, (list, tuple)) else (item,)
            batch = Batch(arguments, {}, batch_first)
        yield batch.mapped(Tensor.detach)
