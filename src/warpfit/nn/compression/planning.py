"""Choose each layer's ranks within a ratio, and make the new layers."""

import math
from collections import Counter
from typing import Any

from torch import nn

from warpfit.nn.compression.calibration import Calibration, Report
from warpfit.nn.compression.fitting import Fit, KeepingNorm, LowRankTable
from warpfit.nn.compression.layers import Layers, size_of
from warpfit.nn.compression.rank_selection import Candidate, allocate_budget, worthwhile
from warpfit.nn.compression.refitting import refit
from warpfit.nn.compression.sensitivity import priced_by_trials


class Plan:
    """`notes` says why each layer stays, or is empty. It gains the reasons that turn up."""

    def __init__(self, layers: Layers, notes: dict[str, str], ratio: float, report: Report) -> None:
        self._layers, self._notes, self._ratio, self._report = layers, notes, ratio, report
        self._total = size_of(layers.module)
        self._free = [name for name, note in notes.items() if not note]
        self._weights = [name for name in self._free if layers.tied_with(name)[0] == name]
        self._fits: dict[str, Fit] = {}
        self._options: dict[str, list[Candidate]] = {}
        for name in self._weights:
            if not layers[name].weight.isfinite().all():
                raise ValueError(f"the weight of layer {name!r} has NaN or infinity")

    def without_data(self) -> dict[str, nn.Module]:
        """It cuts only plain layers if they suffice, which released programs rely on."""
        layers = self._layers
        for name in filter(layers.is_plain, self._weights):
            self._add(name, KeepingNorm(layers[name]))
        suffice = self._size_with(self._least()) <= self._total / self._ratio
        for name in (name for name in self._weights if name not in self._fits):
            if suffice:
                self._leave(name, "without data, it is cut only if the ratio needs it")
            else:
                is_table = isinstance(layer := layers[name], nn.Embedding)
                self._add(name, LowRankTable(layer) if is_table else KeepingNorm(layer))
        return self._built(self._chosen([*self._options.values()], self._budget(self._least())))

    def with_data(self, data: Any) -> tuple[dict[str, nn.Module], dict[str, float]]:
        """The new layers, and the errors of their outputs."""
        self._budget(dict.fromkeys(self._weights, 1))  # to refuse before the work
        if not self._weights:
            return {}, {}
        calibration = Calibration(self._layers, self._free, data, self._report)
        for name in self._weights:
            if fit := calibration.fit(name):
                self._add(name, fit)
            else:
                self._leave(name, "the data never reached it")
        budget = self._budget(self._least())
        priced = priced_by_trials(budget, self._options, self._fits, calibration, self._report)
        new = self._built(chosen := self._chosen(priced, budget))
        refit(calibration, new, chosen, self._report)
        return new, calibration.output_errors(new)

    def _add(self, name: str, fit: Fit) -> None:
        self._fits[name] = fit
        self._options[name] = worthwhile(fit.candidates, self._layers[name].weight.numel())
        self._report(f"factoring {name}")

    def _leave(self, name: str, note: str) -> None:
        self._notes |= dict.fromkeys(self._layers.tied_with(name), note)

    def _least(self) -> dict[str, int]:
        return {name: candidates[0].size for name, candidates in self._options.items()}

    def _size_with(self, sizes: dict[str, int]) -> int:
        """The module's, if some weights had these sizes."""
        return self._total + sum(size - self._layers[n].weight.numel() for n, size in sizes.items())

    def _budget(self, least: dict[str, int]) -> int:
        """The size that some weights may have in all, given the `least` that each can have."""
        total, smallest = self._total, self._size_with(least)
        fixed, allowed = smallest - sum(least.values()), math.floor(total / self._ratio)
        if smallest > allowed:
            raise ValueError(
                f"ratio={self._ratio} is out of reach: {fixed:,} of the {total:,} parameters "
                f"cannot be compressed, and the most is {math.floor(100 * total / smallest) / 100}"
                + "".join(f". Left alone: {note}" for note in self._main_reasons())
            )
        return allowed - fixed

    def _main_reasons(self) -> list[str]:
        layers, sizes = self._layers, Counter[str]()
        listed = {part for name in layers for part in layers.owner(name).modules()}
        for part in (part for part in layers.module.modules() if part not in listed):
            sizes[f"{type(part).__name__} has no Tucker form"] += size_of(part, recurse=False)
        for name, note in self._notes.items():
            sizes[note] += size_of(layers[name]) if note else 0
        return [note for note, _ in (+sizes).most_common(3)]

    def _chosen(self, options: list[list[Candidate]], budget: int) -> dict[str, Candidate]:
        return dict(zip(self._options, allocate_budget(budget, options), strict=True))

    def _built(self, chosen: dict[str, Candidate]) -> dict[str, nn.Module]:
        new: dict[str, nn.Module] = {}
        for name, candidate in chosen.items():
            fit = self._fits.pop(name)
            if candidate.ranks:
                new |= self._layers.with_ties(name, fit.layer_for(candidate))
            self._report(f"building {name}")
        return new
