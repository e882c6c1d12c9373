"""`restore`: give a network the layers that `compress` gave to another of its kind."""

import math
import os
from collections.abc import Collection, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import nn

from warpfit.nn.compression.layers import PLAIN, Layers, blank
from warpfit.nn.compression.rank_selection import Folding, Shape
from warpfit.nn.compression.table import Form, forms_in_table
from warpfit.nn.factored import Ranks


def _linear_form(inputs: int, shapes: dict[str, Shape]) -> tuple[Folding, Ranks]:
    """The core has the outputs' modes first, and its shape does not say how many they are."""
    core = shapes["core"]
    factors = [shapes.get(f"factor_{mode}") for mode in range(len(core))]
    ranks = tuple(factor[-1] if factor else None for factor in factors)
    for split in range(1, len(core)):
        kept = core[-split:] + core[:-split]
        sizes = tuple(f[0] if f else size for f, size in zip(factors, kept, strict=True))
        agree = all(rank in (None, size) for rank, size in zip(ranks, kept, strict=True))
        if agree and math.prod(sizes[:split]) == inputs:
            break
    return (sizes[:split], sizes[split:]), ranks


def _weight_files(source: Any) -> list[Path]:
    """None for a table. A folder is one from `save_pretrained`, which may have several."""
    if not isinstance(source, (str, PathLike)):
        return []
    if not os.path.isdir(source):  # unlike Path, it takes a table's own text too
        return [Path(source)] if str(source).lower().endswith(".safetensors") else []
    if not (files := sorted(Path(source).glob("*.safetensors"))):
        raise ValueError(f"the folder {source} has no .safetensors file")
    return files


def _shapes_in(path: Path) -> dict[str, Shape]:
    path.open("rb").close()  # Python's own errors name the file
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a safetensors file, or is damaged ({error})") from None


def _load(module: nn.Module, files: list[Path], stored: Collection[str]) -> None:
    """A shared tensor is stored under one of its names. Hugging Face leaves out fixed tables."""
    own = module.state_dict(keep_vars=True)
    found = {id(own[key]) for key in stored if key in own}
    fixed = getattr(module, "_keys_to_ignore_on_save", None) or ()
    missing = [key for key, value in own.items() if id(value) not in found and key not in fixed]
    if odd := [key for key in stored if key not in own] or missing:
        raise RuntimeError(f"only one of them has {odd[:3]}")
    for file in files:
        module.load_state_dict(safetensors.torch.load_file(file), strict=False)


def _forms_in_weights(layers: Layers, stored: dict[str, Shape]) -> Iterator[Form]:
    """The shapes of a layer's tensors give its form."""
    for name, layer in layers.items():
        prefixes = [f"{alias}." * bool(alias) for alias in layers.aliases(name)]
        shapes = {
            key.removeprefix(prefix): shape
            for key, shape in stored.items()
            for prefix in prefixes
            if key.startswith(prefix)
        }
        if isinstance(layer, nn.Linear) and len(shapes.get("core", ())) > 1:
            yield Form(name, *_linear_form(layer.in_features, shapes))
        elif isinstance(layer, nn.Embedding) and "core" in shapes:
            yield Form(name, None, shapes["core"][1:])
        elif isinstance(layer, PLAIN) and len(core := shapes.get("core.weight", ())) > 2:
            outer = core[0] if "expand.weight" in shapes else None
            inner = core[1] * getattr(layer, "groups", 1) if "reduce.weight" in shapes else None
            yield Form(name, None, (outer, inner))


def _built(layers: Layers, form: Form) -> Any:
    if type(layer := layers[form.layer]) not in PLAIN:
        raise ValueError(
            f"layer {form.layer!r} is a {type(layer).__name__}. Give the module as it was before "
            "it was compressed"
        )
    try:
        if bool(form.shapes) != isinstance(layer, nn.Linear):
            raise ValueError(f"it is a {type(layer).__name__} here")
        return blank(layer, form.shapes, form.ranks)
    except ValueError as error:
        raise ValueError(
            f"layer {form.layer!r} is not the one that was compressed: {error}"
        ) from None


def restore(module: nn.Module, table: Any) -> nn.Module:
    """Rebuild a compressed network from the original architecture, with no pickle.

    Parameters
    ----------
    module : torch.nn.Module
        The network as it was before `compress`, or a new one of that architecture. Its own weights
        do not matter, and it is not changed.
    table : pandas.DataFrame, str or path
        The table from `compress`, or the ".csv" or ".json" file that pandas wrote from it. Or the
        ".safetensors" file of the compressed network, or its folder from `save_pretrained`. Those
        need no table, since the shapes of the tensors give the layers.

    Returns
    -------
    torch.nn.Module
        A copy of `module` with the compressed layers, in its type, device and mode. From a table
        they are random, and ready for `load_state_dict`. From a safetensors file, all weights are
        loaded already.

    Raises
    ------
    ValueError
        If the table or the file is damaged, or belongs to another architecture.

    See Also
    --------
    compress : Make the network and the table.

    Notes
    -----
    In evaluation mode, on the same device and in the same type, the outputs are those of the saved
    network to the bit.

    Examples
    --------
    >>> import torch
    >>> import warpfit as wf
    >>> from safetensors.torch import save_model
    >>> def network():
    ...     return torch.nn.Sequential(torch.nn.Linear(40, 60), torch.nn.ReLU())
    >>> x = torch.rand(100, 40)
    >>> smaller, table = wf.nn.compress(network(), ratio=2, data=[x])
    >>> save_model(smaller, "smaller.safetensors")
    >>> wf.nn.restore(network(), "smaller.safetensors")(x).equal(smaller(x))
    True

    The table does the same in two steps.

    >>> again = wf.nn.restore(network(), table)
    >>> again.load_state_dict(smaller.state_dict())
    <All keys matched successfully>
    """
    layers = Layers(module)
    new: dict[str, nn.Module] = {}
    files = _weight_files(table)
    if files and any(parameter.is_meta for parameter in module.parameters()):
        raise ValueError("the module is on the meta device, so it has no room for the weights")
    stored = {key: shape for file in files for key, shape in _shapes_in(file).items()}
    for form in _forms_in_weights(layers, stored) if files else forms_in_table([*layers], table):
        is_tied = len(layers.tied_with(form.layer)) > 1
        if form.layer not in new and not (is_tied and isinstance(layers[form.layer], nn.Linear)):
            new |= layers.with_ties(form.layer, layer := _built(layers, form))
            if not files:
                layer.reset_parameters()
    restored = layers.replaced(new)
    try:
        if files:
            _load(restored, files, stored)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(f"{table} holds another architecture than the module: {cause}") from None
    return restored
