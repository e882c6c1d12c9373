from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like, to_numpy
from warpfit.data.inputs.samples import Samples
from warpfit.estimators.base.targets import (
    as_targets,
    classes_of,
    encode_labels,
    is_first_partial_fit,
    is_indicator,
    require_same_classes,
)
from warpfit.estimators.mlp.arguments import is_classes, sizes_may_come_first, third_may_be
from warpfit.estimators.mlp.base import BaseMLP
from warpfit.ops.sparse_rows import Rows
from warpfit.runtime.cpu.views import library_and_views
from warpfit.solvers.networks.steps import Targets

_OUTPUTS = {"squared_error": "identity", "poisson": "exp"}


def _has_stochastic_solver(model: Any) -> bool:
    if model.solver == "lbfgs":
        raise AttributeError("partial_fit needs solver='adam' or 'sgd', not 'lbfgs'")
    return True


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, BaseMLP):
    """A multi-layer perceptron for classification, on a GPU or a CPU.

    It minimises the cross-entropy by back-propagation. It takes the parameters of scikit-learn's
    `MLPClassifier`, with the same defaults, and adds dropout and pre-training. Scale the features
    first: a network learns badly from values far from 1.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int, default=(100,)
        The number of units in each hidden layer.
    activation : {"relu", "tanh", "logistic", "identity"} or list, default="relu"
        The hidden units' function: one for all layers, or a list with one for each.
    solver : {"adam", "sgd", "lbfgs"}, default="adam"
        The optimiser. "adam" and "sgd" take a step for each mini-batch. "lbfgs" runs SciPy's L-BFGS
        on the gradient of all the data, which suits small data. It has no `partial_fit` or
        `dropout`, and ignores `early_stopping`.
    alpha : float, default=1e-4
        The L2 penalty on the weights. It is divided by the batch's size, or by its total sample
        weight.
    batch_size : int or "auto", default="auto"
        The samples in a mini-batch. "auto" is 200, or all of them if there are fewer.
    learning_rate : {"constant", "invscaling", "adaptive"}, default="constant"
        The schedule of "sgd". "invscaling" divides the first rate by `(t_ + 1) ** power_t` after
        each epoch. "adaptive" divides the rate by 5 whenever training would otherwise stop, until
        it is 1e-6 or less.
    learning_rate_init : float, default=1e-3
        The first learning rate of "adam" and "sgd". A change between calls of `partial_fit` takes
        effect.
    power_t : float, default=0.5
        The exponent of "invscaling".
    max_iter : int, default=200
        The most epochs, or iterations of "lbfgs".
    shuffle : bool, default=True
        Whether each epoch takes the samples in a new order.
    tol : float, default=1e-4
        The least gain in the loss, or in the validation score, that counts as progress. For "lbfgs"
        it is the size of gradient at which to stop. With 0 there is no warning at `max_iter`.
    warm_start : bool, default=False
        Whether `fit` goes on from the fitted weights. It counts `n_iter_no_change` and `best_loss_`
        afresh.
    momentum : float, default=0.9
        The momentum of "sgd", from 0 to 1.
    nesterovs_momentum : bool, default=True
        Whether "sgd" uses Nesterov's form of momentum.
    early_stopping : bool, default=False
        Whether to hold out some samples, and judge progress by their score rather than by the
        training loss. The weights of the best epoch are kept.
    validation_fraction : float, default=0.1
        The share of the samples that `early_stopping` holds out.
    beta_1 : float, default=0.9
        The decay of Adam's running mean of the gradient, from 0 to below 1.
    beta_2 : float, default=0.999
        The decay of Adam's running mean of the squared gradient, from 0 to below 1.
    epsilon : float, default=1e-8
        What Adam adds to its denominator, to keep it above zero.
    n_iter_no_change : int or numpy.inf, default=10
        Training stops after more than this many epochs in a row without progress. To run exactly
        `max_iter` epochs with no warning, pass `numpy.inf` and `tol=0`.
    max_fun : int, default=15000
        The most evaluations of the loss by "lbfgs".
    dropout : float, default=0.0
        The share of hidden units that each sample goes without in training, from 0 to below 1.
    pretrain : {"rbm", "autoencoder"}, list or None, default=None
        How to train each hidden layer without labels first, on the output of the one below. A list
        has a choice, or None, for each hidden layer. It helps most when labels are few, since
        `X_unlabeled` joins in. See the notes.
    pretrain_iter : int or "auto", default="auto"
        The epochs of pre-training for each layer. "auto" is 10, or up to 300 for small data.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the first weights, the batches, the validation split, dropout and pre-training. An int
        gives the same draws on every device.
    verbose : int, default=0
        1 shows a progress bar, 0 shows one only for a long fit at a terminal, and -1 never does.
    dtype : {"float32", "float64"} or None, default="float32"
        The type to compute in. None keeps float64, takes float64 for integers that float32 would
        round, and makes all else float32.
    precision : {"highest", "high", "fast"}, default="highest"
        "fast" trains with TF32 products on a GPU, which keep about half of float32's digits. "high"
        is the same as "highest".
    device : str or torch.device, default="auto"
        "cpu", "cuda" or "cuda:N". "auto" is where a torch or CuPy input lives, and for other input
        the GPU if there is one. A model that was fitted on a GPU also predicts without one.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted. After a fit to several labels a sample, the numbers of the columns
        of `y`.
    coefs_ : list of ndarray
        Each layer's weights, of shape (inputs, outputs).
    intercepts_ : list of ndarray
        Each layer's biases.
    n_layers_ : int
        The number of layers, with the input and the output.
    n_outputs_ : int
        The number of output units. Two classes share one.
    out_activation_ : str
        The outputs' function: "softmax" for three or more exclusive classes, and otherwise
        "logistic".
    loss_ : float
        The training loss of the last epoch or iteration.
    loss_curve_ : list of float
        The training loss of each epoch, or of each iteration of "lbfgs".
    best_loss_ : float or None
        The lowest training loss. It is None with `early_stopping` or "lbfgs".
    validation_scores_ : list of float or None
        The accuracy on the held-out samples after each epoch. It is None without `early_stopping`.
    best_validation_score_ : float or None
        The best of those scores.
    n_iter_ : int
        The epochs or iterations of the last call of `fit` or `partial_fit`.
    t_ : int
        The samples that "adam" or "sgd" has seen, over all epochs.
    n_features_in_ : int
        The number of features in the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The features' names. It exists only if the training data's columns were named by text.

    Raises
    ------
    ValueError
        From a fit whose loss overflows. After any error, or Ctrl-C, the model is as it was before
        the call.

    Warns
    -----
    ConvergenceWarning
        If the fit reaches `max_iter` or `max_fun`, or if its loss blows up but stays finite.

    See Also
    --------
    MLPRegressor : The same network for numbers.
    MBPClassifier : Small networks that need no scaling, and take missing values.

    Notes
    -----
    With the same `random_state` and `dtype="float64"`, "adam" and "sgd" draw the same weights,
    batches and validation split as in scikit-learn, and give its result up to rounding.

    Pre-training happens once, not again in `partial_fit` or a warm start, and ignores
    `sample_weight`. An "rbm" layer is trained by CD-1 with the defaults of `RBM`. Its hidden units
    are binary, so its weights are then halved for "tanh" and quartered for "relu" and "identity".
    An "autoencoder" layer has tied weights and its own activation, and 30 % of its inputs are
    masked. Inputs that are far from binary are centred and scaled for the pre-training, and that is
    folded into the weights.

    The training data is held in the device's memory, where sparse input stays sparse. For more,
    call `partial_fit` on parts. `partial_fit` and warm starts keep the layers and the type of the
    first fit. NaN and infinity are refused. Float32 has seven digits, so centre a feature such as a
    timestamp first.

    On a GPU, the first fit with each solver and type compiles a kernel, for about ten seconds. At
    `batch_size=1` the weights stay in shared memory if they fit: on an H100, about 3.5 million with
    "sgd" or 2.4 million with "adam".

    References
    ----------
    D. E. Rumelhart, G. E. Hinton and R. J. Williams (1986). Learning representations by
    back-propagating errors. Nature 323, 533–536. https://doi.org/10.1038/323533a0

    D. P. Kingma and J. Ba (2015). Adam: a method for stochastic optimization. International
    Conference on Learning Representations.

    Examples
    --------
    >>> import warpfit as wf
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.preprocessing import scale
    >>> x, y = load_wine(return_X_y=True)
    >>> x = scale(x)
    >>> model = wf.MLPClassifier((32,), learning_rate_init=0.01, random_state=0)
    >>> round(model.fit(x[::2], y[::2]).score(x[1::2], y[1::2]), 2)
    0.97
    """

    _fitted_attributes = (*BaseMLP._fitted_attributes, "classes_")

    hidden_layer_sizes: Any = (100,)
    activation: Any = "relu"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def _multilabel(self) -> bool:
        return self.out_activation_ == "logistic" and self.n_outputs_ > 1

    def _targets(self, y: Any, x: Rows, *, fresh: bool, classes: Any = None) -> Targets:
        y = as_targets(y, len(x), numeric=False)
        if fresh:
            self.classes_ = classes_of(y, classes)
            exclusive = len(self.classes_) > 2 and y.ndim == 1
            self.n_outputs_ = len(self.classes_) if exclusive or y.ndim == 2 else 1
            self.out_activation_ = "softmax" if exclusive else "logistic"
        else:
            require_same_classes(y, classes, self.classes_)
        if is_indicator(y) != self._multilabel or y.shape[1:] not in [(), (self.n_outputs_,)]:
            raise ValueError(f"y has shape {y.shape}, which does not suit the fitted outputs")
        values = y if self._multilabel else encode_labels(y, self.classes_)[:, None]
        return Targets(
            Samples(values, "y").place(x.dtype, x.device), self.out_activation_ == "softmax"
        )

    def _strata(self, targets: Targets) -> np.ndarray | None:
        return targets.values.numpy(force=True)[:, 0] if self.n_outputs_ == 1 else None

    def _predictions(self, outputs: Tensor, threshold: float) -> np.ndarray:
        """The predictions, coded as the targets are."""
        _, (values,) = library_and_views(outputs)
        if self.out_activation_ == "softmax":
            return to_numpy(values.argmax(1))[:, None]
        return (to_numpy(values > threshold) & (len(self.classes_) > 1)).astype(np.int64)

    def _logits(self, X: Any) -> Tensor:
        return self._outputs(X, "identity")

    def _validation_score(
        self, outputs: Tensor, expected: Tensor, weights: np.ndarray | None
    ) -> float:
        right = (self._predictions(outputs, 0.5) == expected.numpy(force=True)).all(1)
        return float(np.average(right, weights=weights))

    @available_if(_has_stochastic_solver)
    @third_may_be("classes", is_classes)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one more epoch, on these samples.

        The optimiser carries on from the last call, also after `wf.save` and `wf.load`. Each call
        copies the weights to the device and back, so give it many rows at once. It needs
        `solver="adam"` or "sgd", and `early_stopping=False`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : array-like of shape (n_samples,) or (n_samples, n_labels)
            The class of each sample, or a column of 0 and 1 for each of several labels.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each sample counts in the loss. None gives each a weight of 1.
        classes : array-like of shape (n_classes,), default=None
            Every class that any call will see. The first call needs it, unless `fit` came before.
            `partial_fit(X, y, classes)` works too.

        Returns
        -------
        self
            The fitted estimator.
        """
        fresh = is_first_partial_fit(self, classes)
        with self._fitting(X, fresh=fresh) as x:
            targets = self._targets(y, x, fresh=fresh, classes=classes)
            self._fit(x, targets, sample_weight, fresh=fresh, one_epoch=True)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the likeliest class of each sample.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_labels)
            One of `classes_` for each sample, or a row of 0 and 1 after a fit to several labels a
            sample.
        """
        chosen = self._predictions(self._logits(X), 0)
        return chosen if self._multilabel else self.classes_[chosen[:, 0]]

    @np.errstate(under="ignore")
    def _probabilities(self, X: Any, *, log: bool) -> Any:
        # NumPy on the host, where PyTorch's threads would spin on the cores that its BLAS needs.
        xp, (scores,) = library_and_views(self._logits(X))
        if self.out_activation_ == "softmax":
            logs = scores - xp.amax(scores, axis=1, keepdims=True)
            logs -= xp.log(xp.exp(logs).sum(axis=1, keepdims=True))
        elif len(self.classes_) == 1:
            logs = xp.zeros_like(scores)
        else:
            scores = scores if self._multilabel else xp.hstack([-scores, scores])
            logs = scores.clip(max=0) - xp.log1p(xp.exp(-abs(scores)))
        result = logs if log else xp.exp(logs)
        return like(torch.from_numpy(result) if xp is np else result, X)

    def predict_proba(self, X: Any) -> Any:
        """Estimate the probability of each class.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        array of shape (n_samples, n_classes)
            A column for each of `classes_`. A torch or CuPy array for such input, and otherwise
            NumPy.
        """
        return self._probabilities(X, log=False)

    def predict_log_proba(self, X: Any) -> Any:
        """Estimate the logarithm of the probability of each class.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        array of shape (n_samples, n_classes)
            A column for each of `classes_`, finite even where the probability rounds to zero. A
            torch or CuPy array for such input, and otherwise NumPy.
        """
        return self._probabilities(X, log=True)

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        if len(self.classes_) not in ((1, 2) if self.n_outputs_ == 1 else (self.n_outputs_,)):
            raise ValueError(
                f"there are {len(self.classes_)} classes for {self.n_outputs_} outputs"
            )


@sizes_may_come_first
@dataclass(eq=False, repr=False)
class MLPRegressor(MultiOutputMixin, RegressorMixin, BaseMLP):
    """A multi-layer perceptron for regression, on a GPU or a CPU.

    It learns one target or several by back-propagation. It takes the parameters of scikit-learn's
    `MLPRegressor`, with the same defaults, and adds dropout and pre-training. Scale the features
    and the targets first: a network learns badly from values far from 1.

    Parameters
    ----------
    loss : {"squared_error", "poisson"}, default="squared_error"
        What to minimise. "poisson" is for counts: the targets must not be negative, and the output
        goes through an exponential. A first argument that is not text is `hidden_layer_sizes`.
    hidden_layer_sizes : int or sequence of int, default=(100,)
        The number of units in each hidden layer.
    activation : {"relu", "tanh", "logistic", "identity"} or list, default="relu"
        The hidden units' function: one for all layers, or a list with one for each.
    solver : {"adam", "sgd", "lbfgs"}, default="adam"
        The optimiser. "adam" and "sgd" take a step for each mini-batch. "lbfgs" runs SciPy's L-BFGS
        on the gradient of all the data, which suits small data. It has no `partial_fit` or
        `dropout`, and ignores `early_stopping`.
    alpha : float, default=1e-4
        The L2 penalty on the weights. It is divided by the batch's size, or by its total sample
        weight.
    batch_size : int or "auto", default="auto"
        The samples in a mini-batch. "auto" is 200, or all of them if there are fewer.
    learning_rate : {"constant", "invscaling", "adaptive"}, default="constant"
        The schedule of "sgd". "invscaling" divides the first rate by `(t_ + 1) ** power_t` after
        each epoch. "adaptive" divides the rate by 5 whenever training would otherwise stop, until
        it is 1e-6 or less.
    learning_rate_init : float, default=1e-3
        The first learning rate of "adam" and "sgd". A change between calls of `partial_fit` takes
        effect.
    power_t : float, default=0.5
        The exponent of "invscaling".
    max_iter : int, default=200
        The most epochs, or iterations of "lbfgs".
    shuffle : bool, default=True
        Whether each epoch takes the samples in a new order.
    tol : float, default=1e-4
        The least gain in the loss, or in the validation score, that counts as progress. For "lbfgs"
        it is the size of gradient at which to stop. With 0 there is no warning at `max_iter`.
    warm_start : bool, default=False
        Whether `fit` goes on from the fitted weights. It counts `n_iter_no_change` and `best_loss_`
        afresh.
    momentum : float, default=0.9
        The momentum of "sgd", from 0 to 1.
    nesterovs_momentum : bool, default=True
        Whether "sgd" uses Nesterov's form of momentum.
    early_stopping : bool, default=False
        Whether to hold out some samples, and judge progress by their score rather than by the
        training loss. The weights of the best epoch are kept.
    validation_fraction : float, default=0.1
        The share of the samples that `early_stopping` holds out.
    beta_1 : float, default=0.9
        The decay of Adam's running mean of the gradient, from 0 to below 1.
    beta_2 : float, default=0.999
        The decay of Adam's running mean of the squared gradient, from 0 to below 1.
    epsilon : float, default=1e-8
        What Adam adds to its denominator, to keep it above zero.
    n_iter_no_change : int or numpy.inf, default=10
        Training stops after more than this many epochs in a row without progress. To run exactly
        `max_iter` epochs with no warning, pass `numpy.inf` and `tol=0`.
    max_fun : int, default=15000
        The most evaluations of the loss by "lbfgs".
    dropout : float, default=0.0
        The share of hidden units that each sample goes without in training, from 0 to below 1.
    pretrain : {"rbm", "autoencoder"}, list or None, default=None
        How to train each hidden layer without labels first, on the output of the one below. A list
        has a choice, or None, for each hidden layer. It helps most when labels are few, since
        `X_unlabeled` joins in. See the notes.
    pretrain_iter : int or "auto", default="auto"
        The epochs of pre-training for each layer. "auto" is 10, or up to 300 for small data.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the first weights, the batches, the validation split, dropout and pre-training. An int
        gives the same draws on every device.
    verbose : int, default=0
        1 shows a progress bar, 0 shows one only for a long fit at a terminal, and -1 never does.
    dtype : {"float32", "float64"} or None, default="float32"
        The type to compute in. None keeps float64, takes float64 for integers that float32 would
        round, and makes all else float32.
    precision : {"highest", "high", "fast"}, default="highest"
        "fast" trains with TF32 products on a GPU, which keep about half of float32's digits. "high"
        is the same as "highest".
    device : str or torch.device, default="auto"
        "cpu", "cuda" or "cuda:N". "auto" is where a torch or CuPy input lives, and for other input
        the GPU if there is one. A model that was fitted on a GPU also predicts without one.

    Attributes
    ----------
    coefs_ : list of ndarray
        Each layer's weights, of shape (inputs, outputs).
    intercepts_ : list of ndarray
        Each layer's biases.
    n_layers_ : int
        The number of layers, with the input and the output.
    n_outputs_ : int
        The number of targets.
    out_activation_ : str
        The outputs' function: "identity", or "exp" for `loss="poisson"`.
    loss_ : float
        The training loss of the last epoch or iteration.
    loss_curve_ : list of float
        The training loss of each epoch, or of each iteration of "lbfgs".
    best_loss_ : float or None
        The lowest training loss. It is None with `early_stopping` or "lbfgs".
    validation_scores_ : list of float or None
        The R² on the held-out samples after each epoch. It is None without `early_stopping`.
    best_validation_score_ : float or None
        The best of those scores.
    n_iter_ : int
        The epochs or iterations of the last call of `fit` or `partial_fit`.
    t_ : int
        The samples that "adam" or "sgd" has seen, over all epochs.
    n_features_in_ : int
        The number of features in the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The features' names. It exists only if the training data's columns were named by text.

    Raises
    ------
    ValueError
        From a fit whose loss overflows. After any error, or Ctrl-C, the model is as it was before
        the call.

    Warns
    -----
    ConvergenceWarning
        If the fit reaches `max_iter` or `max_fun`, or if its loss blows up but stays finite.

    See Also
    --------
    MLPClassifier : The same network for classes.
    MBPRegressor : Small networks that need no scaling, and take missing values.

    Notes
    -----
    With the same `random_state` and `dtype="float64"`, "adam" and "sgd" draw the same weights,
    batches and validation split as in scikit-learn, and give its result up to rounding.

    Pre-training happens once, not again in `partial_fit` or a warm start, and ignores
    `sample_weight`. An "rbm" layer is trained by CD-1 with the defaults of `RBM`. Its hidden units
    are binary, so its weights are then halved for "tanh" and quartered for "relu" and "identity".
    An "autoencoder" layer has tied weights and its own activation, and 30 % of its inputs are
    masked. Inputs that are far from binary are centred and scaled for the pre-training, and that is
    folded into the weights.

    The training data is held in the device's memory, where sparse input stays sparse. For more,
    call `partial_fit` on parts. `partial_fit` and warm starts keep the layers and the type of the
    first fit. NaN and infinity are refused. Float32 has seven digits, so centre a feature such as a
    timestamp first.

    On a GPU, the first fit with each solver and type compiles a kernel, for about ten seconds. At
    `batch_size=1` the weights stay in shared memory if they fit: on an H100, about 3.5 million with
    "sgd" or 2.4 million with "adam".

    References
    ----------
    D. E. Rumelhart, G. E. Hinton and R. J. Williams (1986). Learning representations by
    back-propagating errors. Nature 323, 533–536. https://doi.org/10.1038/323533a0

    D. P. Kingma and J. Ba (2015). Adam: a method for stochastic optimization. International
    Conference on Learning Representations.

    Examples
    --------
    The network learns to multiply two numbers.

    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    >>> model = wf.MLPRegressor((16,), activation="tanh", solver="lbfgs", tol=1e-3, random_state=0)
    >>> model.fit(x, x[:, 0] * x[:, 1]).predict([[0.5, 0.8], [-0.5, 0.4]]).round(1).tolist()
    [0.4, -0.2]
    """

    loss: str = "squared_error"
    hidden_layer_sizes: Any = (100,)
    activation: Any = "relu"

    def _targets(self, y: Any, x: Rows, *, fresh: bool) -> Targets:
        y = as_targets(y, len(x), numeric=True).reshape(len(x), -1)
        output = _OUTPUTS[checks.one_of(self.loss, "loss", [*_OUTPUTS])]
        if fresh:
            self.n_outputs_, self.out_activation_ = y.shape[1], output
        if y.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {y.shape[1]} columns, but the model has {self.n_outputs_}")
        if output != self.out_activation_:
            raise ValueError("loss cannot change once the model is fitted. Fit afresh")
        if output == "exp" and y.min() < 0:
            raise ValueError(f"y must not be negative for loss='poisson', but has {y.min()}")
        scale = 1 if output == "exp" else 1 / self.n_outputs_
        return Targets(Samples(y, "y").place(x.dtype, x.device), scale=scale)

    def _validation_score(
        self, outputs: Tensor, expected: Tensor, weights: np.ndarray | None
    ) -> float:
        """As `r2_score`, whose checks take longer than a small epoch."""
        y, found = (values.numpy(force=True).astype(float) for values in (expected, outputs))
        if not np.isfinite(found).all():
            return -np.inf
        mean = partial(np.average, axis=0, weights=weights)
        errors, variances = mean((y - found) ** 2), mean((y - mean(y)) ** 2)
        unexplained = np.divide(errors, variances, out=np.sign(errors), where=variances > 0)
        return float(1 - unexplained.mean())

    @available_if(_has_stochastic_solver)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one more epoch, on these samples.

        The optimiser carries on from the last call, also after `wf.save` and `wf.load`. Each call
        copies the weights to the device and back, so give it many rows at once. It needs
        `solver="adam"` or "sgd", and `early_stopping=False`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The values to predict.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each sample counts in the loss. None gives each a weight of 1.

        Returns
        -------
        self
            The fitted estimator.
        """
        fresh = not hasattr(self, "coefs_")
        with self._fitting(X, fresh=fresh) as x:
            targets = self._targets(y, x, fresh=fresh)
            self._fit(x, targets, sample_weight, fresh=fresh, one_epoch=True)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets of each sample.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            The predictions, in float64. They have one axis if there is one output.
        """
        return self._outputs(X, dtype=torch.float64).squeeze(1).numpy(force=True)
