"""Calls by position where warpfit's own order of arguments differs from scikit-learn's.

The signatures have scikit-learn's order. A call in the other order is known by its values.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from warpfit.estimators.base.targets import classes_of
from warpfit.runtime.warning import warn

Method = TypeVar("Method", bound=Callable[..., Any])
Model = TypeVar("Model", bound=type)


def sizes_may_come_first(regressor: Model) -> Model:
    """`MLPRegressor((50,))`: a loss is text, and sizes are not."""
    construct = cast(Any, regressor).__init__

    @wraps(construct)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        if arguments and not isinstance(arguments[0], str):
            arguments = options.pop("loss", cast(Any, regressor).loss), *arguments
        construct(self, *arguments, **options)

    cast(Any, regressor).__init__ = init
    return regressor


def third_may_be(name: str, is_meant: Callable[..., bool]) -> Callable[[Method], Method]:
    """For a method of `X, y, sample_weight`: a third and last argument may be `name` instead."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def call(self: Any, *arguments: Any, **options: Any) -> Any:
            ambiguous = len(arguments) == 3 and name not in options
            if ambiguous and ("sample_weight" in options or is_meant(self, *arguments[1:])):
                arguments, options = arguments[:2], options | {name: arguments[2]}
            return method(self, *arguments, **options)

        return cast(Method, call)

    return decorate


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if hasattr(value, "shape") else np.shape(value)


def is_matrix(model: Any, y: Any, value: Any) -> bool:
    return len(_shape(value)) > 1


def is_classes(model: Any, y: Any, value: Any) -> bool:
    """The first call needs classes. Later, weights are one for each sample, and not the classes."""
    if not hasattr(model, "classes_") or _shape(value) != _shape(y)[:1]:
        return True
    if not np.array_equal(classes_of(model.classes_, value), model.classes_):
        return False
    if len(value) > len(model.classes_) and value is not y and model.classes_.dtype.kind in "biuf":
        warn(
            "the third argument of partial_fit holds just the classes, and is taken as classes. "
            "If these are weights, pass them as sample_weight="
        )
    return True
