"""What a fit found, and how far to trust it, in sentences."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from warpfit.analysis.halves import AGREES, IDENTIFYING
from warpfit.analysis.mode_kinds import grouping_of, label_text, profiles_of, scale_of
from warpfit.analysis.rank.rule import STABLE
from warpfit.cli.result import FitResult
from warpfit.decomposition.congruence import ALIKE
from warpfit.decomposition.mode import Mode

_NAMED, _MOST_OUTLIERS, _ENOUGH_SLICES = 3, 5, 4
_NOTABLE, _EVEN = 0.2, 0.75  # of a component's largest loading
_CANCELLING = 2  # the sum of the components' squares, over the model's


class Check(NamedTuple):
    verdict: str  # "passed", "caution" or "untested"
    text: str


def described(mode: Mode, component: int) -> str:
    """A component along one mode, in a few words."""
    if not (values := mode.loadings[:, component]).any():
        return "zero"
    order = np.argsort(-abs(values), kind="stable")
    if len(values) > 1 and (values / values[order[0]]).min() >= _EVEN:
        return "about the same throughout"
    if profiles := profiles_of(mode):
        peaks = [places[abs(own[:, component]).argmax()] for places, own in profiles]
        first, last = map(label_text, np.quantile(peaks, [0.1, 0.9], method="nearest"))
        return f"peak at {first}" if first == last else f"peak mostly from {first} to {last}"
    if mode.sizes is not None and grouping_of(mode) in (None, next(iter(mode.coords))):
        return "a profile of its own in each slice"
    if scale_of(mode) is not None:
        shape = "peak" if values[order[0]] > 0 else "trough"
        return f"{shape} at {label_text(mode.entries[order[0]])}"
    if name := grouping_of(mode):
        medians = pd.Series(values).groupby(mode.coords[name]).median()
        high, low = (str(group) or "none" for group in (medians.idxmax(), medians.idxmin()))
        return f"by {name}: highest in {high}, lowest in {low}"
    notable = order[abs(values[order]) >= _NOTABLE * abs(values[order[0]])]
    names = [label_text(mode.entries[i]) + " (−)" * bool(values[i] < 0) for i in notable[:_NAMED]]
    more = f" and {len(notable) - _NAMED:,} more" * (len(notable) > _NAMED)
    return "no. " * (mode.labels is None) + ", ".join(names) + more


def _listed(numbers: np.ndarray) -> str:
    return f"component{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def _of_rank(result: FitResult) -> Check:
    if (choice := result.choice) is None:
        return Check("untested", "The rank was given. A range, such as --rank 1:6, compares ranks.")
    return Check("caution" if choice.doubts else "passed", choice.reason)


def _of_starts(model: Any) -> Check:
    if (stability := getattr(model, "stability", None)) is not None:
        if len(weak := np.flatnonzero(stability < ALIKE)):
            return Check("caution", f"The starts disagree on {_listed(weak)}.")
        return Check("passed", "The starts agree on every component.")
    if (shares := getattr(model, "recurrence", None)) is None:
        flag = "--n-init 10" if hasattr(model, "recurrence") else "--consensus"
        return Check("untested", f"Other starts may find other components. {flag} compares them.")
    if len(weak := np.flatnonzero(shares < STABLE)):
        return Check("caution", f"Under {STABLE:.0%} of the starts found {_listed(weak)}.")
    least = "All" if shares.min() == 1 else f"At least {shares.min():.0%}"
    return Check("passed", f"{least} of the starts found each component.")


def _of_halves(result: FitResult) -> Check:
    if (halves := result.halves) is None:
        return Check(
            "untested", "Half of the data may give other components. --split-half tries that."
        )
    text = f"Two halves along {result.samples.title} have a match score of {halves.score:.3f}"
    if (weak := int((halves.congruence < AGREES).sum())) == 0:
        return Check("passed", f"{text}, and agree on every component.")
    return Check("caution", f"{text}. They disagree on {weak} of the components.")


def _of_outliers(table: pd.DataFrame) -> Check:
    if len(table) < _ENOUGH_SLICES:
        return Check(
            "untested", f"Along {table.index.name}, there are too few slices for outliers."
        )
    if not len(flagged := table[table["outlier"]]):
        return Check("passed", f"Along {table.index.name}, no slice is an outlier.")
    names = ", ".join(map(str, flagged.index[:_MOST_OUTLIERS]))
    names += " and others" * (len(flagged) > _MOST_OUTLIERS)
    count = f"{len(flagged):,} of {len(table):,} "
    count += "is an outlier" if len(flagged) == 1 else "are outliers"
    return Check("caution", f"Along {table.index.name}, {count}: {names}.")


def _of_parafac2(model: Any) -> list[Check]:
    found = []
    if model.shape[0] < IDENTIFYING and model.rank > 1:
        found.append(f"With under {IDENTIFYING} slices, other components may fit as well as these.")
    if model.component_variance.sum() > _CANCELLING * model.explained_variance:
        found.append("The components partly cancel each other. --ridge 0.001 keeps them smaller.")
    return [Check("caution", text) for text in found]


def checks_of(result: FitResult) -> list[Check]:
    """The cautions first."""
    kind, model = result.fields["kind"], result.model
    checks = [Check("caution", f"{text[:1].upper()}{text[1:]}.") for text in result.warnings]
    if result.diagnosis["rel_error"].isna().all():
        return [*checks, Check("caution", "Nothing but zeros was fitted.")]
    checks += [_of_rank(result), _of_outliers(result.diagnosis)]
    if kind != "Tucker":
        checks.append(_of_starts(model))
    if kind in ("CP", "PARAFAC2"):
        checks.append(_of_halves(result))
    if kind == "PARAFAC2":
        checks += _of_parafac2(model)
    if getattr(model, "converged", False):
        checks.append(Check("passed", f"The fit converged in {model.n_iter} sweeps."))
    return sorted(checks, key=lambda check: check.verdict)
