"""What `SVC` and `SVR` share: their kernels, support vectors and decision values."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.samples import Samples
from warpfit.data.inputs.sparse import is_sparse
from warpfit.data.inputs.wrappers import unwrapped
from warpfit.data.operands.columns import Columns
from warpfit.data.operands.frame import sparse_frame
from warpfit.estimators.base.on_device import DeviceEstimator, on_host, require_shapes
from warpfit.estimators.svm.options import KERNELS, kernel_for, settings_for
from warpfit.ops.sparse_rows import Rows, SparseRows, taken
from warpfit.runtime.memory import parse_budget, require
from warpfit.runtime.precision import Precision
from warpfit.solvers.driver import warn_of_doubtful_fit
from warpfit.solvers.kernel_space import Kernel, KernelSpace
from warpfit.solvers.svm.matrix import Computed, KernelMatrix, Precomputed
from warpfit.solvers.svm.plan import COPIES, Settings
from warpfit.solvers.svm.rounds import Solution

_CELLS_AT_ONCE = 1 << 24
_GAP_SLACK = 1.01  # a GPU compares gradients by their leading bits
_CPU = torch.device("cpu")


@dataclass(eq=False, repr=False, kw_only=True)
class BaseSVM(DeviceEstimator):
    """Its *machines* are one for each pair of classes, or the one of a regression."""

    _fitted_attributes: ClassVar[tuple[str, ...]] = (
        *("n_features_in_", "support_", "support_vectors_", "n_support_", "dual_coef_"),
        *("intercept_", "kernel_", "n_iter_", "fit_status_", "shape_fit_"),
    )
    shape_fit_ = ()  # the first release kept none
    _training_data = None  # for a kernel that is a function

    C: float = 1.0
    kernel: Any = "rbf"
    degree: float = 3
    gamma: float | str = "scale"
    coef0: float = 0.0
    shrinking: bool = True
    tol: float = 1e-3
    cache_size: float | None = None
    max_iter: int = -1
    random_state: Any = None
    verbose: int = 0
    max_memory: float | str | None = None
    dtype: Any = None
    precision: Precision = "highest"
    device: str | torch.device = "auto"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = isinstance(self.kernel, str) and self.kernel == "precomputed"
        return tags

    def __dir__(self) -> list[str]:
        """Notebooks and debuggers read all that is listed, so what would be made dense is not."""
        hidden = ("support_vectors_", "coef_") * is_sparse(vars(self).get("support_vectors_"))
        return [name for name in object.__dir__(self) if name not in hidden and hasattr(self, name)]

    @property
    def _takes_samples(self) -> bool:
        """Or else the kernel's values."""
        return isinstance(self.kernel, str) and self.kernel != "precomputed"

    def _samples(self, given: Any) -> Samples:
        return Samples(given, keep_sparse=self._takes_samples)

    def _check_size(self, nbytes: int, device: torch.device) -> None:
        needed = (COPIES if self._takes_samples else 0) * nbytes
        require(needed, device, "Use fewer samples or features", parse_budget(self.max_memory))

    @property
    def _stored_vectors(self) -> Any:
        """An array, or after sparse input a SciPy matrix."""
        if "support_vectors_" not in vars(self):
            raise AttributeError("support_vectors_ needs a fit")
        return vars(self)["support_vectors_"]

    @property
    def support_vectors_(self) -> np.ndarray:
        """The support vectors. After sparse input, this dense array is built at each call."""
        if not is_sparse(stored := self._stored_vectors):
            return stored
        remedy = "support_vectors_ is dense. Take the rows support_ of the training data"
        require(math.prod(stored.shape) * stored.dtype.itemsize, _CPU, remedy)
        return stored.toarray()

    @support_vectors_.setter
    def support_vectors_(self, vectors: Any) -> None:
        self.__dict__["support_vectors_"] = vectors

    @property
    def _fitted_dtype(self) -> torch.dtype:
        return checks.solver_dtype(self._stored_vectors, None)

    def _by_machine(self, parts: Tensor) -> Tensor:
        """Add up `(rows, classes, rows of dual_coef_)`."""
        raise NotImplementedError

    def _weighted_sums(
        self, device: torch.device, part: Callable[[Tensor, slice], Tensor]
    ) -> Tensor:
        """For each machine. A `part` takes one class's coefficients, and their span."""
        coefficients = torch.tensor(self.dual_coef_.T, device=device)
        spans = [slice(*ends) for ends in pairwise([0, *self.n_support_.cumsum().tolist()])]
        return self._by_machine(torch.stack([part(coefficients[s], s) for s in spans], 1))

    def _normals(self) -> tuple[Tensor, Columns | None]:
        """Of a linear kernel: `(features, machines)`, for sparse vectors only in their columns."""
        if not len(self.support_):
            return torch.from_numpy(np.zeros((self.n_features_in_, len(self.intercept_)))), None
        # A machine's coefficients sum to zero, so a shift changes nothing but the rounding.
        vectors = Samples(self._stored_vectors, keep_sparse=True).rows(torch.float64, _CPU)
        if isinstance(vectors, Tensor):
            shifted = vectors - vectors[0]
            return self._weighted_sums(_CPU, lambda weights, span: shifted[span].T @ weights), None
        inside = (frame := sparse_frame(vectors)).enter(vectors)
        normals = self._weighted_sums(_CPU, lambda weights, span: inside[span].transposed @ weights)
        return normals[: len(frame.origin)] / frame.scale, frame.columns

    @property
    def coef_(self) -> np.ndarray:
        """The features' weights, if the kernel is linear."""
        if self.kernel_["kind"] != "linear":
            raise AttributeError("coef_ is only available when using a linear kernel")
        normals, columns = self._normals()
        return (columns.widen(normals.T) if columns else normals.T).numpy()

    @contextmanager
    def _training(self, X: Any) -> Iterator[Rows]:
        """Yields the samples, or their kernel matrix."""
        given = self.kernel(X, X) if callable(self.kernel) else X
        with self._fitting(given, fresh=True) as x:
            if not self._takes_samples and len(x) != x.shape[1]:
                raise ValueError(
                    f"the kernel must be a square matrix, with a row and a column for each "
                    f"training sample, but has shape {tuple(x.shape)}"
                )
            self.shape_fit_ = tuple(x.shape)
            yield x
            self.__dict__.pop("_training_data", None)
            if callable(self.kernel):
                self._training_data, self.shape_fit_ = X, tuple(getattr(X, "shape", [len(x)]))
            elif self._takes_samples and is_sparse(unwrapped(X, "X")) and isinstance(x, Tensor):
                self.support_vectors_ = SparseRows.from_dense(x[self.support_]).to_scipy()
        if self.fit_status_:
            name, steps = type(self).__name__, np.max(self.n_iter_)
            message = f"{name} stopped after {steps} steps, short of tol={self.tol}"
            warn_of_doubtful_fit(f"{message}. Scale X, lower C, or raise tol or max_iter")

    def _solve(
        self,
        x: Rows,
        order: np.ndarray,
        bounds: np.ndarray,
        solver: Callable[[KernelMatrix, Tensor, Settings], Solution],
        classes: np.ndarray,
    ) -> Solution:
        """Fit to the samples in `order`, and store the result. The arrays have a cell for all."""
        kernel = kernel_for(x, self.kernel, self.gamma, self.coef0, self.degree)
        settings, placed = settings_for(self, len(x)), torch.from_numpy(order).to(x.device)
        if kernel.kind == "precomputed":
            matrix: KernelMatrix = Precomputed(x.to_dense(), placed)
        else:
            space = KernelSpace(taken(x, placed), kernel, self.precision, bounds.max())
            matrix = Computed(space.centres, space.function)
        solution = solver(matrix, torch.from_numpy(bounds[order]).to(x.device), settings)
        coefficients, intercepts, gaps = solution.coefficients.numpy(force=True), *solution[1:3]
        if not math.isfinite(intercepts.sum() + gaps.sum()):
            raise ValueError("the kernel overflows on X. Scale X, or lower gamma, degree or C")
        support = order[used := coefficients.any(0)]
        sizes = np.bincount(classes[support], minlength=classes.max() + 1)
        self.support_, self.n_support_ = support.astype(np.int32), sizes.astype(np.int32)
        self.dual_coef_, self.intercept_ = coefficients.compress(used, 1), intercepts.copy()
        self.kernel_ = kernel._asdict()
        self.fit_status_ = int(gaps.max() > _GAP_SLACK * settings.tol)
        vectors = x[torch.from_numpy(support)] if self._takes_samples else x.to_dense()[:0, :0]
        stored = on_host(vectors) if isinstance(vectors, Tensor) else vectors.to_scipy()
        self.support_vectors_ = stored
        if kernel.kind == "linear":  # which was of the centred data
            inside = space.centres.values[torch.from_numpy(np.flatnonzero(used))]
            dots = space.frame.dots_with_origin(inside).numpy(force=True)
            members = classes[support] == np.arange(len(sizes))[:, None]
            parts = torch.from_numpy((members * dots) @ self.dual_coef_.T)
            self.intercept_ -= self._by_machine(parts[None])[0].numpy()
        return solution

    def _margins(self, template: Rows) -> Callable[[Any], Tensor]:
        """The decision function of each machine, without its intercept."""
        kernel, device = Kernel(**self.kernel_), template.device
        if not len(self.support_):
            return lambda x: torch.zeros(len(x), len(self.intercept_), device=device)
        if kernel.kind == "linear":
            normals, columns = self._normals()
            normals = normals.to(device).contiguous()
            columns = columns and Columns(columns.used.to(device), columns.features)
            return lambda x: (columns.narrow(x) if columns else x).to(torch.float64) @ normals
        if kernel.kind == "precomputed":
            support = torch.tensor(self.support_, device=device)
            return lambda x: self._weighted_sums(
                device, lambda weights, span: x[:, support[span]].double() @ weights
            )
        vectors = Samples(self._stored_vectors, keep_sparse=True).rows(template.dtype, device)
        space = KernelSpace(vectors, kernel, self.precision, abs(self.dual_coef_).max(), template)
        return lambda x: self._weighted_sums(device, partial(space.combine, space.points(x)))

    def _map_decisions(
        self, X: Any, finish: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None
    ) -> Tensor:
        """Apply `finish` to the decision values of all the machines, in blocks of rows."""
        check_is_fitted(self)
        if self._training_data is not None:
            X = self.kernel(X, self._training_data)

        def prepare(template: Rows) -> Callable[[Rows], Tensor]:
            margins = self._margins(template)
            intercepts = torch.tensor(self.intercept_, device=template.device)

            def decide(x: Rows) -> Tensor:
                if not (decisions := (margins(x) + intercepts).to(x.dtype)).isfinite().all():
                    raise ValueError("the kernel overflows on X. Scale X as the training data was")
                return finish(decisions)

            step = max(_CELLS_AT_ONCE // len(self.n_support_) ** 2, 1)
            return lambda x: torch.cat([decide(rows) for rows in x.split(step)])

        return self._map_blocks(X, prepare, dtype)

    def _check_savable(self) -> None:
        if self._training_data is not None:
            raise TypeError(
                "a kernel that is a function cannot be saved, since a file runs no code. Use "
                "kernel='precomputed', or pickle the model"
            )

    def _check_shapes_for(self, groups: int, rows: int, machines: int) -> None:
        """Of support vectors in so many `groups`, with so many `rows` of coefficients."""
        kind = checks.one_of(Kernel(**self.kernel_).kind, "the kernel", KERNELS)
        vectors, is_given = int(self.n_support_.sum()), kind == "precomputed"
        require_shapes(
            "the support vectors and their coefficients",
            [
                self.n_support_,
                self.support_,
                self._stored_vectors,
                self.dual_coef_,
                self.intercept_,
            ],
            [
                *((groups,), (vectors,), (0, 0) if is_given else (vectors, self.n_features_in_)),
                *((rows, vectors), (machines,)),
            ],
        )
        if is_given and not all(0 <= row < self.n_features_in_ for row in self.support_.tolist()):
            raise ValueError("support_ goes beyond the training samples")
