"""What the results of `cp`, `tucker` and `parafac2` share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.alignment import aligned
from warpfit.data.inputs.arrays import (
    as_array,
    float_type,
    like,
    times_power_of_two,
    to_numpy,
    to_tensor,
)
from warpfit.data.inputs.checked import CheckedInput, Placement
from warpfit.data.inputs.labels import labels_of, mode_of
from warpfit.data.inputs.wrappers import Coords, Labelled, Labels, Names, unwrapped
from warpfit.data.operands.make import make_operand
from warpfit.data.operands.make.standardisation import Standardisation
from warpfit.data.operands.protocols import FullOperand, Operand
from warpfit.data.storage.checkpoint import require_same
from warpfit.decomposition.mode import Mode
from warpfit.decomposition.options import warn_of_unseen_slices
from warpfit.products.inputs import common_device, common_dtype
from warpfit.runtime.memory import require, working_on

if TYPE_CHECKING:
    import pandas as pd


def workspace_bytes(operand: Operand) -> int:
    """A generous bound: a transform makes few passes, so streaming costs it little."""
    return math.prod(operand.shape) * operand.dtype.itemsize // 4


@dataclass(eq=False, repr=False, kw_only=True)
class Decomposition:
    """Factors, and the weights or the core that joins them. It unpacks as that pair."""

    factors: list[Any]
    rel_error: float
    history: np.ndarray
    n_iter: int
    converged: bool
    mode_names: Names
    labels: Labels
    nonnegative: tuple[int, ...] = ()
    center: np.ndarray | None = None
    scale: np.ndarray | None = None
    coords: Coords = ()

    @property
    def rank(self) -> Any:
        raise NotImplementedError

    @property
    def _weights_or_core(self) -> Any:
        raise NotImplementedError

    def _reconstruct(self, weights_or_core: Tensor, /, *factors: Tensor) -> Tensor:
        raise NotImplementedError

    def _loadings(self, operand: FullOperand, mode: int) -> Tensor:
        raise NotImplementedError

    @property
    def _takes_negatives(self) -> bool:
        return True

    @property
    def _kind(self) -> str:
        return type(self).__name__.removesuffix("Model")

    @property
    def _figure(self) -> tuple[str, float]:
        """What `history` follows, and its last value."""
        return "relative error", self.rel_error

    def _require_free(self, mode: int) -> None:
        """Raise unless new slices can be added along the mode."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(factor) for factor in self.factors)

    @property
    def explained_variance(self) -> float:
        return 1 - self.rel_error**2

    def loadings(self, mode: int | str) -> "pd.DataFrame":
        """Give one mode's factor as a labelled table.

        Parameters
        ----------
        mode : int or str
            The mode, by number or name.

        Returns
        -------
        loadings : pandas.DataFrame
            A row for each slice, indexed by its label. The columns are `component_0`,
            `component_1` and so on, and then the mode's `coords`, such as a patient's status.
        """
        return self._mode(mode_of(mode, self.mode_names, "mode")).table()

    def _mode(self, mode: int) -> Mode:
        factor, coords = to_numpy(self.factors[mode]), self.coords[mode] if self.coords else {}
        return Mode(mode, self.mode_names[mode], self.labels[mode], factor, coords)

    def to_dense(self) -> Any:
        """Build the tensor that the model stands for.

        Any centring and scaling is undone, which TensorLy's `cp_to_tensor` and
        `tucker_to_tensor` do not do.

        Returns
        -------
        dense : array of shape `shape`
            The model's value in every cell, the missing ones included, in the units of the
            data. It is the same kind of array as the factors.

        Raises
        ------
        MemoryError
            If the tensor does not fit in memory.
        """
        arrays = self._arrays()
        dtype, device = common_dtype(arrays), common_device(arrays)
        require(math.prod(self.shape) * dtype.itemsize, device, "Work with the factors instead")
        with working_on(device):
            dense = self._reconstruct(*(to_tensor(array, dtype, device) for array in arrays))
            if self.scale is not None:
                dense = dense * dense.new_tensor(self.scale)
            if self.center is not None:
                dense = dense + dense.new_tensor(self.center)
            return like(dense, self[0])

    def transform(
        self,
        new: Any,
        mode: int | str = 0,
        *,
        mask: Any = None,
        device: str | torch.device = "auto",
    ) -> Any:
        """Find the loadings of new slices, such as new samples, with the rest of the model fixed.

        They are the best rows that the slices would add to the factor of `mode`, which must have no
        constraint. The fit's loss, bounds and penalties still hold, so on the fitted data the
        result is close to `factors[mode]`. The model is not changed.

        Parameters
        ----------
        new : array or sparse tensor
            Any input that a fit takes, with the model's shape in the other modes. One slice
            is therefore `new[None]` for mode 0. If it has mode names or labels, they may come
            in any order. It is in the data's own units, and gets the fit's `center` and
            `scale`; where those are along `mode`, each new slice gets its own.
        mode : int or str, default=0
            The mode along which the slices are new, by number or name.
        mask : array of the shape of `new`, or "stored", default=None
            False or 0 where a cell is missing, as NaN is. "stored" makes a sparse tensor's
            absent cells missing, for a CP model. With missing cells, `new` is copied to
            float64.
        device : str or torch.device, default="auto"
            "cpu", "cuda" or "cuda:N". "auto" is the device of a torch or CuPy input. Other
            input goes to the GPU if there is one, unless the job is small.

        Returns
        -------
        loadings : array of shape (n_slices, rank)
            A row for each slice, of the model's type. It is torch or CuPy for such input, and
            otherwise NumPy. Along a mode that Tucker left uncompressed, it is the new slices
            of the core, with that mode in its place.

        Warns
        -----
        UserWarning
            If a slice has no observed cell, and so gets zero loadings.
        """
        self._require_free(mode := mode_of(mode, self.mode_names, "mode"))
        source = self._checked(new, mask, "new", mode)
        others = [shape[:mode] + shape[mode + 1 :] for shape in (source.shape, self.shape)]
        if len(source.shape) != len(self.shape) or others[0] != others[1]:
            wanted = ", ".join("n" if m == mode else str(size) for m, size in enumerate(self.shape))
            raise ValueError(f"new must have shape ({wanted}) for n slices, not {source.shape}")
        arrays = self._arrays()
        dtype, rank = checks.solver_dtype(arrays[0], None), max(arrays[0].shape)
        chosen = source.device_for(device, rank, sweeps=1, if_incomplete=rank)
        require_same(source.shards.group, mode=mode, model=[*arrays, self.center, self.scale])
        with working_on(chosen):
            standard = partial(Standardisation.for_new_slices, self.center, self.scale, mode)
            wide = float_type(source.values) is None and source.dtype_for(None) == torch.float64
            placement = Placement(torch.float64 if wide else dtype, chosen)
            operand = make_operand(source, placement, standard(), workspace_bytes)
            if operand.missing and operand.dtype != torch.float64:  # a row may be near singular
                del operand
                operand = make_operand(
                    source, Placement(torch.float64, chosen), standard(), workspace_bytes
                )
            warn_of_unseen_slices(operand, source, [mode])
            loadings = times_power_of_two(self._loadings(operand, mode), operand.exponent)
            return like(loadings.to(dtype).contiguous(), new)

    def _checked(self, new: Any, mask: Any, name: str, mode: int | None = None) -> CheckedInput:
        """Data in the model's order. Along `mode`, its slices may be new."""
        own, wanted = labels_of(new, len(self.shape)), (self.mode_names, self.labels)
        ordered = aligned(new, wanted, name, free=mode)
        if ordered is not new and not (mask is None or isinstance(mask, str)):
            mask = unwrapped(aligned(mask, own, "mask"), "mask")
            if np.shape(mask) == unwrapped(new, name).shape:  # else the source refuses it
                mask = Labelled(mask, *own)
        mask = aligned(mask, wanted, "mask", free=mode)
        return CheckedInput(ordered, mask, name, signed=self._takes_negatives)

    def _arrays(self) -> list[Any]:
        return [as_array(part, "the model") for part in (self[0], *self.factors)]

    def _float64(self, part: Any, device: torch.device) -> Tensor:
        return to_tensor(as_array(part, "the model"), torch.float64, device).detach()

    def __iter__(self) -> Iterator[Any]:
        return iter((self._weights_or_core, self.factors))

    def __getitem__(self, index: int) -> Any:
        return (self._weights_or_core, self.factors)[index]

    def __len__(self) -> int:
        return 2

    def __repr__(self) -> str:
        name, value = self._figure
        return (
            f"{type(self).__name__}(shape={self.shape}, rank={self.rank}, "
            f"{name.replace('relative ', 'rel_')}={value:.6g}, "
            f"n_iter={self.n_iter}, converged={self.converged})"
        )
