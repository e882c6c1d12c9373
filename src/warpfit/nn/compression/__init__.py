"""`compress`: replace a module's layers by Tucker layers."""

from collections.abc import Iterable, Mapping
from itertools import count
from operator import length_hint
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from warpfit.data.inputs import checks
from warpfit.nn.compression.eligible import reasons_to_skip
from warpfit.nn.compression.layers import Layers
from warpfit.nn.compression.planning import Plan
from warpfit.nn.compression.refitting import STAGES
from warpfit.nn.compression.table import table_of
from warpfit.runtime.memory import working_on
from warpfit.runtime.progress import progress_bar
from warpfit.runtime.warning import warn


def _check(module: nn.Module, ratio: float, data: Any) -> None:
    if checks.non_negative(ratio, "ratio") < 1:
        raise ValueError(f"ratio is the old size over the new, so at least 1, not {ratio}")
    if any(parameter.is_meta for parameter in module.parameters()):
        raise ValueError("the module has no weights yet. Load them")
    is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if data is not None and (not is_iterable or isinstance(data, (str, bytes))):
        raise TypeError(f"data must be an iterable of batches, not {type(data).__name__}")


def compress(
    module: nn.Module,
    *,
    ratio: float,
    data: Iterable[Any] | None = None,
    exclude: str | Iterable[str] = (),
    progress: bool | None = None,
) -> tuple[nn.Module, pd.DataFrame]:
    """Copy a network, with Tucker layers for its linear layers, convolutions and embeddings.

    With `data`, each layer is fitted to its outputs, and the parameters go where the network's
    output needs them. That takes only forward passes, and the copy often works as it is. Without
    `data` only the norm of each weight is kept, which ruins a pretrained network until it is
    fine-tuned, so it warns. Either way, score the copy on your own task before you use it.

    Parameters
    ----------
    module : torch.nn.Module
        The trained network, or a single layer. It is not changed. The work is done on its device.
    ratio : float
        The old number of parameters over the new, at least 1. With 3, the copy has at most a third
        as many. All parameters count, those of layers that are left alone too.
    data : iterable of batches, default=None
        Inputs like those that the network will get, in random order: some 16,000 tokens, or a few
        hundred sentences or pictures. A batch is a tensor, a tuple of arguments, or a dict of them
        by name, as a tokenizer gives. Labels that `forward` has no place for are dropped from a
        tuple. It is read once, so a generator will do. A lone tensor or dict is one batch.
    exclude : str or iterable of str, default=()
        Layers to leave alone, or modules that hold them. Each is a name from
        `module.named_modules()`, or a pattern such as `"*.attn"`, as in `fnmatch`.
    progress : bool, default=None
        Whether to show a progress bar. None shows one for a long job at a terminal.

    Returns
    -------
    smaller : torch.nn.Module
        The copy. It shares no parameter with `module`.
    table : pandas.DataFrame
        A row for each linear, convolution or embedding layer, with these columns:

        - `layer`: its name in the module, or for an attention's projection in the copy.
        - `in_shape`, `out_shape`, `rank`: the new layer's arguments. Only linear ones have shapes.
        - `size`, `new_size`: its parameters before and after. A tied weight counts once.
        - `rel_error`: the relative error of its weight, in the Frobenius norm.
        - `note`: why it was left alone, or empty.
        - `output_error`, with `data` only: the relative error of its outputs, on the inputs that
          the original layer gets from the first samples.

    Raises
    ------
    ValueError
        If `ratio` is out of reach; the message gives the highest that can be had. Also if a weight
        is not loaded or not finite, the module cannot take a batch, nothing matches an entry of
        `exclude`, or a `forward` has been replaced by a function.
    MemoryError
        If there is no room for the covariance of each layer's inputs.

    Notes
    -----
    Hugging Face's `Conv1D` counts as a linear layer. A head that is tied to an embedding stays
    tied. `torch.nn.MultiheadAttention` becomes a module that takes the same arguments, and has the
    layers `q_proj`, `k_proj`, `v_proj` and `out_proj`. Without `data`, only plain `Linear` and
    `Conv2d` layers are cut, unless the ratio needs the others.

    A layer is left alone if it would not gain, the data never reaches it, it shares its weight or
    bias in another way, has hooks, parametrizations or state of its own, or is a subclass or a
    transposed convolution. So is one whose `weight` a parent reads. That is seen from the code of
    the parent's `forward` and of the functions that it names. Any other read raises
    `AttributeError` in the copy: pass that layer's name in `exclude`.

    See Also
    --------
    restore : Open a compressed network that was saved.
    TuckerLinear.from_linear, TuckerConv2d.from_conv : Convert one layer, at ranks that you choose.

    References
    ----------
    Kim, Y.-D., Park, E., Yoo, S., Choi, T., Yang, L. and Shin, D. (2016). Compression of deep
    convolutional neural networks for fast and low power mobile applications. ICLR.
    https://arxiv.org/abs/1511.06530

    Examples
    --------
    These inputs vary in only five directions, so a quarter of the parameters lose nothing of the
    outputs, though most of the weight is gone.

    >>> import torch
    >>> import warpfit as wf
    >>> _ = torch.manual_seed(0)
    >>> network = torch.nn.Sequential(torch.nn.Linear(64, 100), torch.nn.ReLU())
    >>> x = torch.randn(1000, 5) @ torch.randn(5, 64)
    >>> smaller, table = wf.nn.compress(network, ratio=4, data=x.split(100))
    >>> type(smaller[0]).__name__, int(table["size"].sum()), bool(table["new_size"].sum() <= 1625)
    ('TuckerLinear', 6500, True)
    >>> round(float(table["output_error"][0]), 3), bool(table["rel_error"][0] > 0.8)
    (0.0, True)
    """
    layers = Layers(module)
    _check(module, ratio, data)
    notes = reasons_to_skip(layers, [exclude] if isinstance(exclude, str) else [*exclude])
    if isinstance(data, (Tensor, np.ndarray, Mapping)):
        data = [data]
    device = next((p.device for p in module.parameters()), torch.device("cpu"))
    free = sum(not note for note in notes.values())
    steps, done = 2 * free + (0 if data is None else length_hint(data) + free + STAGES), count(1)
    with progress_bar("compress", steps, progress) as update, working_on(device), torch.no_grad():
        plan = Plan(layers, notes, ratio, lambda step: update(min(next(done), steps), step))
        new, errors = (plan.without_data(), None) if data is None else plan.with_data(data)
        table = table_of(layers, new, notes, errors)
        update(steps, "")
    if data is None and new:
        warn(
            "without data, compress keeps only the norm of each weight. A pretrained network then "
            "gives other answers until it is fine-tuned. Pass some of its inputs as data="
        )
    return layers.replaced(new), table
