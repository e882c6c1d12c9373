"""`save` and `load`. Every later release must open what this one writes."""

from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from warpfit.data.storage import container
from warpfit.data.storage.files import refuse_read_only

# The module with `serialise` and `deserialise` for each kind that is not an estimator.
_MODULES = {
    "CPModel": "decompositions",
    "TuckerModel": "decompositions",
    "Parafac2Model": "decompositions",
    "TableModel": "table_model",
    "Consensus": "consensus",
    "GenePrograms": "programs",
}


def _serialiser(kind: str) -> Any:
    """None for an unknown kind. It imports only that module, since scikit-learn takes a second."""
    module = import_module(f"warpfit.io.models.{_MODULES.get(kind, 'estimators')}")
    return module if kind in _MODULES or module.is_estimator(kind) else None


def save(model: Any, path: str | PathLike[str]) -> None:
    """Write a fitted model to a file.

    The file is in the safetensors format, with the model's settings and labels as JSON in its
    metadata. Unlike a pickle, it runs no code when it is loaded, and every later release opens
    it. It is written under a temporary name and then renamed, so an earlier file survives a
    failure.

    Parameters
    ----------
    model : CPModel, TuckerModel, Parafac2Model, Consensus, GenePrograms or estimator
        The result of `cp`, `tucker`, `parafac2`, `consensus_nmf` or `gene_programs`, any fitted
        warpfit estimator, or a model from `warpfit train`. Of a `RankChoice`, save one of its
        `models`.
    path : str or path
        The file to write, usually ending in ".safetensors". Its folder must exist. A file that
        is there already is replaced, unless it is read-only.

    Raises
    ------
    TypeError
        If `model` is not one of those.
    ValueError
        If an estimator is not fitted, or the labels take over 100 MB, which is a few million.

    See Also
    --------
    load : Read it back.

    Notes
    -----
    The file of gene programmes holds the raw counts too, unless they are very large.

    An estimator is saved without its `set_output` choice, and a `random_state` that is a
    generator becomes None. An `init` that is a function becomes the default, and a model whose
    `kernel` is one is refused. Labels are kept as text unless they are numbers, or times without a
    time zone. The layers of `warpfit.nn` are saved as other PyTorch modules are.

    Examples
    --------
    >>> import warpfit as wf
    >>> model = wf.cp([[1.0, 2.0], [3.0, 6.0]], 1, random_state=0)
    >>> wf.save(model, "model.safetensors")
    >>> wf.load("model.safetensors").to_dense().round(3)
    array([[1., 2.],
           [3., 6.]])
    """
    ours = (cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("warpfit."))
    if (kind := next(filter(_serialiser, ours), None)) is None:
        hint = ". Save one of its models" if type(model).__name__ == "RankChoice" else ""
        if hasattr(model, "state_dict"):
            hint = ". Save a network with safetensors.torch.save_model"
        raise TypeError(f"model must be a warpfit model, not {type(model)}{hint}")
    refuse_read_only(Path(path))
    container.write(Path(path), kind, *_serialiser(kind).serialise(kind, model))


def load(path: str | PathLike[str]) -> Any:
    """Read a model that `save` or the `warpfit` command wrote.

    No code from the file runs. Files from every earlier release open, and a model that was
    fitted on a GPU loads on a machine without one.

    Parameters
    ----------
    path : str or path
        The model's file. For a file of data, use `read`.

    Returns
    -------
    model : CPModel, TuckerModel, Parafac2Model, Consensus, GenePrograms or estimator
        The kind that was saved, with NumPy arrays. A model from `warpfit train` has
        `predict(table)` for a DataFrame, and the fitted estimator as `estimator`.

    Raises
    ------
    ValueError
        If the file is not a warpfit model, is damaged, is a checkpoint, or needs a later
        release.

    See Also
    --------
    save : Write one.
    read : Read an array of data.

    Examples
    --------
    >>> import warpfit as wf
    >>> points = [[0.0, 0.0], [0.0, 1.0], [9.0, 9.0], [9.0, 10.0]]
    >>> wf.save(wf.KMeans(2, random_state=0).fit(points), "kmeans.safetensors")
    >>> model = wf.load("kmeans.safetensors")
    >>> model.cluster_centers_[model.predict([[8.0, 8.0]])].round(1)
    array([[9. , 9.5]])
    """
    kind, arrays, details = container.read(Path(path))
    if kind == container.CHECKPOINT:
        raise ValueError(f"{path} is a checkpoint, not a model. Give it to the fit that wrote it")
    if (serialiser := _serialiser(kind)) is None:
        raise ValueError(f"{path} holds a {kind!r}, which this warpfit does not know. Upgrade it")
    try:
        return serialiser.deserialise(kind, arrays, details)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ValueError(f"{path} is damaged ({error!r})") from None
