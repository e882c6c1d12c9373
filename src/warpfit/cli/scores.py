"""How well a table model predicts: on given rows, on held-out rows, or by cross-validation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.metrics import precision_recall_fscore_support, r2_score, root_mean_squared_error
from sklearn.model_selection import KFold, StratifiedKFold

from warpfit.data.inputs.spelling import places_among
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.base.targets import stratified_holdout
from warpfit.estimators.table import TableModel
from warpfit.runtime.warning import keeping_filters, warn

Score = dict[str, Any]  # as it goes into the JSON
_OVERALL = {"accuracy": ("accuracy", ".2%"), "r2": ("R²", ".4f"), "rmse": ("RMS error", ".4g")}
_PER_CLASS = ("precision", "recall", "f1", "rows")
_MOST_CLASSES_SHOWN = 30


def score(y: pd.Series, predicted: np.ndarray, classes: Sequence[str] = ()) -> Score:
    """`y` may spell the model's `classes` otherwise, or have others. An undefined score is NaN."""
    if y.dtype.kind == "f":
        return {"r2": r2_score(y, predicted), "rmse": root_mean_squared_error(y, predicted)}
    (codes, texts), known = y.factorize(), [*map(str, classes)]
    places = places_among(texts, known, are_codes=True)
    spelt = [known[p] if p >= 0 else text for text, p in zip(texts, places, strict=True)]
    true = np.array(spelt)[codes]
    names, numbered = np.unique(np.r_[true, predicted.astype(str)], return_inverse=True)
    with keeping_filters("The number of unique classes"):
        measures = precision_recall_fscore_support(*numbered.reshape(2, -1), zero_division=np.nan)
    table = pd.DataFrame(dict(zip(_PER_CLASS, measures, strict=True)), names.tolist())
    per_class = table.astype({"rows": int}).to_dict("index")
    return {"accuracy": float((true == predicted).mean()), "per_class": per_class}


def _predict_held(estimator: Any, x: pd.DataFrame, y: pd.Series, held: np.ndarray) -> np.ndarray:
    """The encoding too is learnt from the other rows alone."""
    trial = TableModel.fitted(clone(estimator), x[~held], y[~held])
    with keeping_filters(""):  # ignore warnings of texts that only held-out rows have
        return trial.predict(x[held])


def hold_out(
    estimator: Any, x: pd.DataFrame, y: pd.Series, share: float, seed: int | None
) -> Score:
    strata = np.zeros(len(y)) if y.dtype.kind == "f" else y.factorize()[0]
    held = stratified_holdout(strata, share, np.random.default_rng(seed))
    found = score(y[held], _predict_held(estimator, x, y, held)) if held.sum() > 1 else {}
    return {"held_out_rows": held.sum(), **found}


def _folds(y: pd.Series, count: int, seed: int | None) -> list[np.ndarray]:
    """A mask of the rows of each fold."""
    is_numeric, sizes = y.dtype.kind == "f", y.value_counts()
    if count > (most := len(y) // 2 if is_numeric else sizes.max()):  # R² needs two rows
        raise ValueError(f"{y.name} has too few rows for {count} folds. Pass --cv {most} or less")
    if not is_numeric and sizes.iloc[1] == 1:
        raise ValueError(
            f"only {sizes.index[0]!r} is in more than one row of {y.name}, so a fold may have "
            "nothing to learn. Leave out --cv"
        )
    if not is_numeric and sizes.min() < count:
        warn(f"some folds lack the class {sizes.idxmin()!r}, which has fewer than {count} rows")
    kind = KFold if is_numeric else StratifiedKFold
    splitter = kind(count, shuffle=True, random_state=legacy_generator(seed))
    with keeping_filters("The least populated class"):
        return [np.isin(np.arange(len(y)), rows) for _, rows in splitter.split(y, y)]


def cross_validate(
    estimator: Any, x: pd.DataFrame, y: pd.Series, count: int, seed: int | None
) -> Score:
    """The folds' mean and standard deviation. A class is scored on all the folds together."""
    predicted, folds = np.empty(len(y), y.dtype), []
    for held in _folds(y, count, seed):
        predicted[held] = _predict_held(estimator, x, y, held)
        fold = score(y[held], predicted[held])
        folds.append({name: fold[name] for name in _OVERALL if name in fold})
    found = score(y, predicted) | {"held_out_rows": len(y), "folds": folds}
    for name, values in pd.DataFrame(folds).items():
        found |= {name: values.mean(), f"{name}_std": values.std()}
    return found


def as_text(score: Score, before: str, after: str) -> str:
    """A line between those words, and below it a table of any classes."""
    parts = [
        f"{title} {score[name]:{form}}"
        + (f" ± {score[f'{name}_std']:{form}}" if "folds" in score else "")
        for name, (title, form) in _OVERALL.items()
        if name in score
    ]
    lines = [before + ", ".join(parts) + after]
    if "per_class" in score:
        table = pd.DataFrame.from_dict(score["per_class"], "index").rename(columns={"f1": "F1"})
        if len(table) > _MOST_CLASSES_SHOWN:
            lines.append(f"the {_MOST_CLASSES_SHOWN} worst of {len(table)} classes; --json has all")
            table = table.nsmallest(_MOST_CLASSES_SHOWN, "F1")
        text = table.rename_axis(columns="class").to_string(float_format="%.3f", na_rep="-")
        lines += [f"  {line}" for line in text.splitlines()]
    return "\n".join(lines)
