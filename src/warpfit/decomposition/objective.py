"""What a CP fit minimises, and under which constraints: the arguments that say so, checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from warpfit.constraints import L1, Constraint
from warpfit.data.inputs import checks
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.inputs.labels import mode_of, mode_title
from warpfit.data.inputs.scales import sorting_of
from warpfit.data.inputs.work import likely_sweeps
from warpfit.data.operands.make.standardisation import Standardisation
from warpfit.data.operands.protocols import Operand
from warpfit.decomposition import options
from warpfit.ops.column_step.rule import LONGEST
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.updates import updates_for


def is_poisson(loss: Any) -> bool:
    return bool(checks.one_of(loss, "loss", ["squared", "poisson"]) == "poisson")


def refuse_other_models_options(
    model: str, loss: Any, constraints: Any, groups: Any, mask: Any
) -> None:
    """For the functions that fit several kinds of model."""
    given = (
        {"loss='poisson'": is_poisson(loss), "constraints": bool(constraints)}
        if model != "cp"
        else {}
    )
    given |= {"mask": mask is not None} if model == "parafac2" else {"groups": groups is not None}
    if refused := [name for name, is_given in given.items() if is_given]:
        raise ValueError(f"model={model!r} cannot go with {' or '.join(refused)}. Leave that out")


def _by_mode(constraints: Any, source: CheckedInput) -> dict[int, Constraint]:
    example = "{0: wf.constraints.Unimodal()}"
    if not isinstance(constraints, Mapping):
        raise TypeError(
            f"constraints must be a dict by mode, such as {example}, not {constraints!r}"
        )
    found = {}
    for key, constraint in constraints.items():
        mode = mode_of(key, source.names, "each mode in constraints")
        title = mode_title(mode, source.names)
        if mode in found or isinstance(constraint, (list, tuple)):
            raise ValueError(f"{title} can take only one constraint, beside nonnegative")
        if not isinstance(constraint, Constraint):
            raise TypeError(
                f"the constraint on {title} must be Unimodal(), L1(strength) or Smooth(strength) "
                f"from wf.constraints, not {constraint!r}"
            )
        if mode == source.shards.mode:
            raise ValueError(
                f"constraints cannot be on {title}, which is sharded. Shard another mode"
            )
        if source.shape[mode] > LONGEST:
            raise ValueError(f"constraints take up to {LONGEST:,} slices, but {title} has more")
        if not isinstance(constraint, L1) and sorting_of(source.labels[mode]) is not None:
            raise ValueError(
                f"{constraint} takes the slices of {title} in their order, but their labels "
                "neither rise nor fall. Sort them, or pass a plain array"
            )
        found[mode] = constraint
    return dict(sorted(found.items()))


@dataclass(frozen=True)
class Objective:
    order: int
    poisson: bool
    bounded: tuple[int, ...]
    constraints: dict[int, Constraint]
    ridge: float
    standard: Standardisation

    @classmethod
    def of(
        cls,
        source: CheckedInput,
        loss: Any,
        nonnegative: Any,
        constraints: Any,
        ridge: Any,
        center: Any,
        scale: Any,
    ) -> Self:
        bounded = options.nonnegative_modes(nonnegative, source.names)
        by_mode = {} if constraints is None else _by_mode(constraints, source)
        order, ridge = len(source.shape), checks.non_negative(ridge, "ridge")
        standard = options.standard_for(
            center, scale, source.names, () if is_poisson(loss) else bounded
        )
        if not is_poisson(loss):
            return cls(order, False, bounded, by_mode, ridge, standard)
        given = {"constraints": by_mode, "ridge": ridge}
        given |= {
            "center": standard.center_mode is not None,
            "scale": standard.scale_mode is not None,
        }
        if refused := [name for name, value in given.items() if value]:
            raise ValueError(
                f"loss='poisson' cannot go with {' or '.join(refused)}. Leave that out, or use "
                "loss='squared'"
            )
        return cls(order, True, tuple(range(order)), by_mode, ridge, standard)

    def likely_sweeps(self, max_iter: int, tol: float) -> int:
        """In those of least squares, which take a fifth of the time of Poisson's."""
        return likely_sweeps(max_iter, tol) * (5 if self.poisson else 1)

    def settings(
        self, modes: Sequence[int], max_iter: Any, tol: Any, has_callback: bool = False
    ) -> Settings:
        """For complete data."""
        limits = checks.at_least(max_iter, "max_iter", 1), checks.non_negative(tol, "tol")
        updates = updates_for(self.order, self.bounded, self.constraints)
        return Settings(modes, *limits, self.ridge, updates, has_callback)

    def for_data(self, operand: Operand, source: CheckedInput, settings: Settings) -> Settings:
        """With missing cells the squared error has fewer terms, so the penalties shrink with it.

        It warns of the slices that will get zero loadings.
        """
        zeroed = sorted({*settings.modes} - {*settings.interpolated})
        options.warn_of_unseen_slices(operand, source, zeroed)
        share = operand.missing.observed_share if operand.missing else 1
        updates = updates_for(self.order, self.bounded, self.constraints, share)
        return replace(settings, ridge=self.ridge * share, updates=updates)
