"""`save` and `load`. Every later release must open what this one writes."""

from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from warpfit.data.storage import container
from warpfit.data.storage.files import refuse_read_only

# The module that has `taken_apart` and `assembled` for each kind. Only the one in use is imported,
# since scikit-learn takes a second.
_KINDS = {
    "CPModel": "decompositions",
    "TuckerModel": "decompositions",
    "NMF": "estimators",
    "SemiSupervisedNMF": "estimators",
    "MLPClassifier": "estimators",
    "MLPRegressor": "estimators",
    "RBM": "estimators",
    "DBN": "estimators",
    "DenoisingAutoencoder": "estimators",
    "MBPClassifier": "estimators",
    "MBPRegressor": "estimators",
    "MBPSearch": "estimators",
    "KMeans": "estimators",
    "RBFClassifier": "estimators",
    "RBFRegressor": "estimators",
    "SOM": "estimators",
    "SVC": "estimators",
    "TableModel": "table_model",
    "Consensus": "consensus",
}


def _module(kind: str) -> Any:
    return import_module(f"warpfit.io.models.{_KINDS[kind]}")


def save(model: Any, path: str | PathLike[str]) -> None:
    """Write `model` to one safetensors file. A file at `path` is replaced whole or not at all."""
    ours = (cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("warpfit."))
    if (kind := next(filter(_KINDS.__contains__, ours), None)) is None:
        hint = ". Save one of its models" if type(model).__name__ == "RankChoice" else ""
        raise TypeError(f"model must be a warpfit model, not {type(model)}{hint}")
    refuse_read_only(Path(path))
    container.write(Path(path), kind, *_module(kind).taken_apart(kind, model))


def load(path: str | PathLike[str]) -> Any:
    """The model in a file that `save` wrote, with NumPy arrays. No code from the file runs."""
    kind, arrays, details = container.read(Path(path))
    if kind == container.CHECKPOINT:
        raise ValueError(f"{path} is a checkpoint, not a model. Give it to the fit that wrote it")
    if kind not in _KINDS:
        raise ValueError(f"{path} holds a {kind!r}, which this warpfit does not know. Upgrade it")
    try:
        return _module(kind).assembled(kind, arrays, details)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ValueError(f"{path} is damaged ({error!r})") from None
