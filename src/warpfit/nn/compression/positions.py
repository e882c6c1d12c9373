"""Show a network the positions that its data is too short to reach.

Layers keep only the directions that their inputs have. Without this, a language model that was
fitted to short texts would be ruined on long ones.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from warpfit.nn.tucker_embedding import TuckerEmbedding

_RUNS = 16  # of neighbours, which attention treats as it would in a real text
_LEAST_LENGTH = 4  # fewer words could count upwards by chance


def _are_positions(args: tuple[Any, ...]) -> bool:
    """Whether each sequence of an embedding's indices starts by counting upwards alike."""
    if len(args) != 1 or not (indices := args[0]).numel() or indices.shape[-1:] < (_LEAST_LENGTH,):
        return False
    counting = indices.flatten()[0] + torch.arange(_LEAST_LENGTH, device=indices.device)
    return bool((indices[..., :_LEAST_LENGTH] == counting).all())


@contextmanager
def _before_lookups(network: nn.Module, hook: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for part in network.modules():
            if type(part) in (nn.Embedding, TuckerEmbedding):
                stack.enter_context(part.register_forward_pre_hook(hook))
        yield


@contextmanager
def watching_positions(network: nn.Module) -> Iterator[set[nn.Module]]:
    """The set gains each table of positions of which a tenth or more is not reached."""
    short: set[nn.Module] = set()

    def watch(table: Any, args: tuple[Any, ...]) -> None:
        if _are_positions(args) and args[0].max() < 0.9 * table.num_embeddings - 1:
            short.add(table)

    with _before_lookups(network, watch):
        yield short


def spreading_positions(network: nn.Module) -> AbstractContextManager[None]:
    """Meanwhile, positions are moved apart until they fill their table."""

    def spread(table: Any, args: tuple[Any, ...]) -> Tensor | None:
        if not _are_positions(args):
            return None
        steps = (indices := args[0]) - indices.flatten()[0]
        runs = steps.clamp(min=0) // max(int(steps.max()) // _RUNS, 1)
        return indices + runs * (table.num_embeddings - 1 - indices.max()) // runs.max()

    return _before_lookups(network, spread)
