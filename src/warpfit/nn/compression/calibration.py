"""One pass over a user's data, which gives each layer's moments and keeps a few batches."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from warpfit.nn.compression.batches import Batch, batches_of
from warpfit.nn.compression.fitting import Fit, KeepingOutputs, LowRankTable
from warpfit.nn.compression.layers import Layers
from warpfit.nn.compression.moments import Moments, Usage
from warpfit.nn.compression.positions import watching_positions
from warpfit.nn.compression.running import Output, Reference, hooked, outputs_for
from warpfit.nn.factored import norm
from warpfit.runtime.memory import require

# Trials run on the first samples: those that give so many rows of output, or else take so many
# multiplications and give the least rows.
_TRIAL_ROWS, _TRIAL_WORK, _LEAST_ROWS, _MOST_TRIAL_BATCHES = 2048, 8e10, 16, 256
# Refits run on the next: so many rows for each input of the widest linear layer, within limits.
_ROWS_AN_INPUT, _LEAST_REFIT_ROWS, _MOST_BYTES, _MOST_BATCHES = 8, 16_384, 256 << 20, 1024
_SPREAD_EVERY = 8  # batches, one is run again with its positions moved apart
_INPUT_ERRORS = TypeError, ValueError, RuntimeError, LookupError, AttributeError, AssertionError
Report = Callable[[str], None]  # of a step that is done


def _vocabulary(layers: Layers, outputs: list[Output]) -> int | None:
    """The number of words, if an output scores them. Equal sizes alone could be chance."""
    tables = {name: layer for name, layer in layers.items() if isinstance(layer, nn.Embedding)}
    found = (
        table.num_embeddings
        for name, table in tables.items()
        for rows, is_logits in outputs
        if table.embedding_dim < table.num_embeddings == rows.shape[1]
        and (is_logits or len(layers.tied_with(name)) > 1)
    )
    return max(found, default=None)


@dataclass
class Miss:
    """The norms of the error in a layer's outputs and of those outputs, over so many values."""

    gap: float = 0
    size: float = 0
    values: int = 0


class Calibration:
    """What `data` shows of the layers with these `names`.

    `network` is a copy in evaluation mode, on the same parameters. `order` has the layers that it
    called. `reference` holds the batches for trials, and `spare` others.
    """

    def __init__(self, layers: Layers, names: list[str], data: Any, report: Report) -> None:
        self.layers, self._names = layers, names
        self._vocabulary: int | None = None
        self.network = self.network_with({})
        self.order: dict[str, None] = {}
        self.spare: list[Batch] = []
        self._moments: dict[str, Moments] = {}
        self.usage: dict[str, Usage] = {}
        for name in names:
            if not isinstance(layer := layers[name], nn.Embedding):
                self._moments[name] = Moments(layer)
            elif layers.tied_with(name)[0] == name:
                self.usage[name] = Usage(layer.weight)
        for device in {moments.device for moments in self._moments.values()}:
            sizes = [each.nbytes for each in self._moments.values() if each.device == device]
            require(sum(sizes) + 8 * max(sizes), device, "Exclude some layers")
        self.reference = Reference(self.network, self._read(data, report), self._vocabulary)

    def network_with(self, new: dict[str, nn.Module]) -> nn.Module:
        projections = {n: self.layers[n] for n in self._names if n in self.layers.projections}
        return self.layers.replaced(projections | new, share=self._names).eval()

    def _read(self, data: Any, report: Report) -> list[Batch]:
        """The batches for trials."""
        trials: list[Batch] = []
        wanted, room = 1.0, _MOST_BYTES  # as a share of what trials need; for spare batches
        linear = [each for each in self._moments.values() if isinstance(each.layer, nn.Linear)]
        for number, batch in enumerate(batches_of(data, self.network), 1):
            widest = max(linear, key=lambda each: each.width * bool(each.rows), default=None)
            short = widest and widest.rows < max(_LEAST_REFIT_ROWS, _ROWS_AN_INPUT * widest.width)
            with watching_positions(self.network) as unreached:
                rows, work = self._observe(number, batch)
            parts = [batch]
            if wanted > 0:
                share = max(rows / _TRIAL_ROWS, min(work / _TRIAL_WORK, rows / _LEAST_ROWS))
                first, *parts = self._split(batch, wanted / max(share, 1 / _MOST_TRIAL_BATCHES))
                trials.append(first.mapped(Tensor.clone))
                wanted -= max(share, 1 / _MOST_TRIAL_BATCHES)
            if unreached and number % _SPREAD_EVERY == 1:
                self._observe(number, spread := replace(batch, spread=True))
                parts.append(spread)
            for part in parts if short and len(self.spare) < _MOST_BATCHES else ():
                if (room := room - part.nbytes) >= 0:
                    self.spare.append(part.mapped(Tensor.clone))
            report(f"batch {number}")
        if not trials:
            raise ValueError("data has no batches. A generator can be read only once")
        return trials

    def _observe(self, number: int, batch: Batch) -> tuple[int, int]:
        """The rows of the network's output, and the multiplications that they took."""
        work = 0

        def add(name: str, x: Tensor, y: Tensor) -> None:
            nonlocal work
            self.order[name] = None
            if name in self._moments:
                work += y.numel() * self.layers[name].weight[0].numel()
                self._moments[name].add(self.real(name, batch, x))
            else:
                self.usage[self.layers.tied_with(name)[0]].add(self.real(name, batch, x))

        try:
            with hooked(self.network, self._names, add):
                outputs = outputs_for(self.network, batch)
        except _INPUT_ERRORS as error:
            if "memory" in str(error):
                raise
            raise ValueError(
                f"the module cannot take batch {number} of data ({error}). A batch is a tensor, "
                "a tuple of the module's arguments with no labels, or a dict of them by name"
            ) from error
        if not outputs:
            raise ValueError("the module returns no tensor of floats, so no error can be measured")
        for name in self.order:
            if name in self._moments and not self._moments[name].is_finite():
                raise ValueError(f"batch {number} of data gives layer {name!r} NaN or infinity")
        self._add_scores(outputs)
        return max(len(rows) for rows, _ in outputs), work

    def _add_scores(self, outputs: list[Output]) -> None:
        """A word that the network finds likely counts in its embedding and in its head."""
        self._vocabulary = _vocabulary(self.layers, outputs)
        for name in self._names:
            weight, is_first = self.layers[name].weight, self.layers.tied_with(name)[0] == name
            if is_first and weight.ndim == 2 and len(weight) == self._vocabulary:
                if name not in self.usage:
                    self.usage[name] = Usage(weight)
                for logits in (rows for rows, _ in outputs if rows.shape[1] == self._vocabulary):
                    self.usage[name].add_scores(logits)

    def _split(self, batch: Batch, share: float) -> list[Batch]:
        if (count := math.ceil(share * batch.samples)) >= batch.samples:
            return [batch]
        parts = [batch.part(slice(count)), batch.part(slice(count, None))]
        try:
            for part in parts:
                outputs_for(self.network, part)
        except _INPUT_ERRORS:  # the first axis is not one of samples, as for a graph's nodes
            return [batch]
        return parts

    def real(self, name: str, batch: Batch, x: Tensor) -> Tensor:
        """A layer's input or output with no padding. A convolution mixes that in."""
        is_by_rows = isinstance(self.layers[name], (nn.Linear, nn.Embedding))
        return batch.without_padding(x) if is_by_rows else x

    def shares(self, name: str) -> Tensor | None:
        """Of the rows of an embedding, or of a head over its words."""
        return self.usage[name].shares() if name in self.usage else None

    def fit(self, name: str) -> Fit | None:
        """None if the data never reached that layer. It frees the layer's moments."""
        tied = self.layers.tied_with(name)
        found = [self._moments.pop(each) for each in tied if each in self._moments]
        moments = next((each for each in found if each.rows), None)
        if not isinstance(layer := self.layers[name], nn.Embedding):
            return KeepingOutputs(layer, moments, self.shares(name)) if moments else None
        is_reached = any(each in self.order for each in tied)
        return LowRankTable(layer, self.shares(name), moments) if is_reached else None

    def trial(
        self, network: nn.Module, new: dict[str, nn.Module], *, stand_in: bool = True
    ) -> tuple[float, dict[str, Miss]]:
        """The divergence when `new` layers stand in for the network's own, and each one's miss."""
        misses = {name: Miss() for name in new}

        def compare(batch: Batch, name: str, x: Tensor, y: Tensor) -> Tensor:
            found, miss = new[name](x), misses[name]
            gap, size = (self.real(name, batch, part) for part in (found - y, y))
            miss.gap, miss.size = math.hypot(miss.gap, norm(gap)), math.hypot(miss.size, norm(size))
            miss.values += gap.numel()
            return found if stand_in else y

        return self.reference.divergence(network, new, compare), misses

    def checked_network(self, new: dict[str, nn.Module]) -> tuple[nn.Module, float]:
        """The network with `new` layers, and its divergence."""
        try:
            return (network := self.network_with(new)), self.trial(network, {})[0]
        except AttributeError as error:
            if not (names := [name for name, layer in new.items() if layer is error.obj]):
                raise
            raise ValueError(
                f"the module reads the {error.name} of layer {names[0]!r}. Pass that in exclude"
            ) from error

    def output_errors(self, new: dict[str, nn.Module]) -> dict[str, float]:
        """Each new layer's relative error, on the inputs that the old one gets in the trials."""
        misses = self.trial(self.network, new, stand_in=False)[1]
        return {name: miss.gap / (miss.size or 1) for name, miss in misses.items()}
