from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from torch import Tensor
from torch.nn.functional import logsigmoid, one_hot

from warpfit.data.inputs.arrays import like
from warpfit.estimators.base.on_device import on_host, require_shapes
from warpfit.estimators.base.targets import as_targets, encode_classes, predicted_classes
from warpfit.estimators.mbp.base import BaseMBP, to_unit_range
from warpfit.runtime.memory import require


class MBPClassifier(ClassifierMixin, BaseMBP):
    """A Multiple Back-Propagation network for classification, on a GPU or a CPU.

    This is a small sigmoid network that needs no learning rate and no scaling, and takes NaN as a
    missing value. The output of each selective unit is multiplied by its importance for the sample.
    A space network, which is one sigmoid layer on the same inputs, gives those importances. Both
    networks follow the gradient of one loss: half the squared error, averaged over the samples. Two
    classes share one sigmoid output, and more have one each.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int, default=(16,)
        The number of units in each hidden layer.
    selective : bool or list of bool, default=True
        True makes the first hidden layer selective, and False is plain back-propagation. A list has
        a choice for each hidden layer.
    n_init : int, default=1
        The number of networks to train from different starts, side by side on a GPU. The one with
        the lowest loss is kept. The first is the one that `n_init=1` gives.
    max_iter : int, default=2000
        The most epochs. An epoch is one step on all the training samples.
    early_stopping : bool, default=True
        Whether to hold out some samples, stop when their error no longer falls, and keep the
        weights at which it was lowest. If False, all samples train for `max_iter` epochs, and the
        weights with the lowest training loss are kept.
    validation_fraction : float, default=0.2
        The share of each class that `early_stopping` holds out.
    n_iter_no_change : int, default=50
        A network stops after this many epochs without a fall of `tol` in its held-out RMS error.
        The count begins once its training loss is 5 % below that of a constant prediction.
    tol : float, default=5e-4
        The least fall that counts, in scaled units. With 0 there is no warning at `max_iter`.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the validation split and the first weights. An int gives the same start on every
        device, and the same result on the same device.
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
        The class labels, sorted.
    coefs_ : list of ndarray
        Each layer's weights, of shape (inputs, outputs). The network acts on
        `(X - center_) / scale_`.
    intercepts_ : list of ndarray
        Each layer's biases.
    selective_ : list of bool
        Whether each hidden layer is selective.
    space_coefs_ : list of ndarray
        The space network's weights for each selective layer, of shape (n_features, units).
    space_intercepts_ : list of ndarray
        The space network's biases for each selective layer.
    input_coefs_ : ndarray of shape (2, n_features) or None
        The weights of the units that handle missing values: a row for the main network, and one for
        the space network. It is None if no training value was missing.
    input_intercepts_ : ndarray of shape (2, n_features) or None
        The biases of those units.
    center_ : ndarray of shape (n_features,)
        The middle of each feature's range.
    scale_ : ndarray of shape (n_features,)
        Half of each feature's range, or 1 if it is constant.
    mean_ : ndarray of shape (n_features,)
        Each feature's mean.
    loss_curve_ : ndarray of shape (n_iter_,)
        The kept network's training loss in each epoch, in scaled units.
    validation_curve_ : ndarray of shape (n_iter_,) or None
        Its held-out loss in each epoch. It is None without `early_stopping`.
    init_losses_ : ndarray of shape (n_init,)
        The best loss of each network, on the held-out samples if there are any.
    n_iter_ : int
        The epochs that the kept network ran.
    n_features_in_ : int
        The number of features in the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The features' names. It exists only if the training data's columns were named by text.

    Warns
    -----
    ConvergenceWarning
        If the kept network reached `max_iter` with `early_stopping`.
    UserWarning
        If new data has NaN but the training data had none. `mean_` then stands in for it.

    See Also
    --------
    MBPSearch : Tries many widths and starts.
    MBPRegressor : The same network for numbers.
    MLPClassifier : For large networks and wide data.

    Notes
    -----
    If `fit` sees any NaN, each feature passes through a unit `tanh(w * x + b)` that gives 0 where
    the value is missing. This is the Neural Selective Input Model. A feature that is constant in
    training, or always missing, is ignored. Infinity is refused.

    Each feature's range is mapped to that from -1 to 1, so a wild outlier squeezes the other values
    together: clip it, or take logarithms. Features whose spread is tiny beside their size, such as
    timestamps, need `dtype="float64"`.

    Each weight has its own adaptive step size. If the error rises, the best weights come back and
    the step sizes are halved. Training is chaotic, so another device or type gives another network
    after some hundred epochs.

    The data is held dense in the device's memory, with up to four working copies. A GPU is quickest
    when the network fits in shared memory: about 25,000 weights on an H100. For wide data, such as
    images, use an MLP. There is no `sample_weight` or `partial_fit`.

    References
    ----------
    N. Lopes and B. Ribeiro (2009). GPU implementation of the Multiple Back-Propagation algorithm.
    Intelligent Data Engineering and Automated Learning, Lecture Notes in Computer Science 5788.
    https://doi.org/10.1007/978-3-642-04394-9_55

    Examples
    --------
    The features are not scaled, and a tenth of the values are missing.

    >>> import numpy as np
    >>> import warpfit as wf
    >>> from sklearn.datasets import load_wine
    >>> x, y = load_wine(return_X_y=True)
    >>> x[np.random.default_rng(0).random(x.shape) < 0.1] = np.nan
    >>> model = wf.MBPClassifier((8,), n_iter_no_change=10, random_state=0).fit(x[::2], y[::2])
    >>> model.score(x[1::2], y[1::2]) > 0.9
    True
    """

    _fitted_attributes = (*BaseMBP._fitted_attributes, "classes_")

    def _targets(self, y: Any, x: Tensor) -> tuple[Tensor, np.ndarray]:
        """The target outputs, and each sample's class. It sets `classes_`."""
        self.classes_, strata = encode_classes(y, len(x))
        count = len(self.classes_)
        require(16 * len(x) * count, x.device, "Use fewer classes")
        labels = torch.from_numpy(strata).to(x.device)
        return (one_hot(labels, count) if count > 2 else labels[:, None]).to(x.dtype), strata

    def fit(self, X: Any, y: Any) -> Self:
        """Train `n_init` networks, and keep the best.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy. NaN is a missing value.
        y : array-like of shape (n_samples,)
            The class of each sample, as a number or a text.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._fitting(X, fresh=True) as x:
            self._fit(x, *self._targets(y, x))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the likeliest class of each sample.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        ndarray of shape (n_samples,)
            One of `classes_` for each sample.
        """
        chosen = predicted_classes(self._map_blocks(X, self._network))
        return self.classes_[chosen.numpy(force=True)]

    def predict_proba(self, X: Any) -> Any:
        """Estimate the probability of each class.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        array of shape (n_samples, n_classes)
            The sigmoid outputs, scaled to a sum of 1, with a column for each of `classes_`. A torch
            or CuPy array for such input, and otherwise NumPy.
        """
        scores = self._map_blocks(X, self._network)
        scores = scores if scores.shape[1] > 1 else torch.cat([-scores, scores], 1)
        return like(logsigmoid(scores).softmax(1), X)

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        if len(self.classes_) != max(outputs := len(self.intercepts_[-1]), 2):
            raise ValueError(f"there are {len(self.classes_)} classes for {outputs} outputs")


class MBPRegressor(MultiOutputMixin, RegressorMixin, BaseMBP):
    """A Multiple Back-Propagation network for regression, on a GPU or a CPU.

    This is a small sigmoid network that needs no learning rate and no scaling, and takes NaN as a
    missing value. The output of each selective unit is multiplied by its importance for the sample.
    A space network, which is one sigmoid layer on the same inputs, gives those importances. Both
    networks follow the gradient of one loss: half the squared error, averaged over the samples. The
    outputs are linear, and each target's range is mapped to that from -1 to 1.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int, default=(16,)
        The number of units in each hidden layer.
    selective : bool or list of bool, default=True
        True makes the first hidden layer selective, and False is plain back-propagation. A list has
        a choice for each hidden layer.
    n_init : int, default=1
        The number of networks to train from different starts, side by side on a GPU. The one with
        the lowest loss is kept. The first is the one that `n_init=1` gives.
    max_iter : int, default=2000
        The most epochs. An epoch is one step on all the training samples.
    early_stopping : bool, default=True
        Whether to hold out some samples, stop when their error no longer falls, and keep the
        weights at which it was lowest. If False, all samples train for `max_iter` epochs, and the
        weights with the lowest training loss are kept.
    validation_fraction : float, default=0.2
        The share of the samples that `early_stopping` holds out.
    n_iter_no_change : int, default=50
        A network stops after this many epochs without a fall of `tol` in its held-out RMS error.
        The count begins once its training loss is 5 % below that of a constant prediction.
    tol : float, default=5e-4
        The least fall that counts, in scaled units. With 0 there is no warning at `max_iter`.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the validation split and the first weights. An int gives the same start on every
        device, and the same result on the same device.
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
    target_center_ : ndarray of shape (n_outputs,)
        The middle of each target's range.
    target_scale_ : ndarray of shape (n_outputs,)
        Half of each target's range. A prediction is `target_center_ + target_scale_ * output`.
    coefs_ : list of ndarray
        Each layer's weights, of shape (inputs, outputs). The network acts on
        `(X - center_) / scale_`.
    intercepts_ : list of ndarray
        Each layer's biases.
    selective_ : list of bool
        Whether each hidden layer is selective.
    space_coefs_ : list of ndarray
        The space network's weights for each selective layer, of shape (n_features, units).
    space_intercepts_ : list of ndarray
        The space network's biases for each selective layer.
    input_coefs_ : ndarray of shape (2, n_features) or None
        The weights of the units that handle missing values: a row for the main network, and one for
        the space network. It is None if no training value was missing.
    input_intercepts_ : ndarray of shape (2, n_features) or None
        The biases of those units.
    center_ : ndarray of shape (n_features,)
        The middle of each feature's range.
    scale_ : ndarray of shape (n_features,)
        Half of each feature's range, or 1 if it is constant.
    mean_ : ndarray of shape (n_features,)
        Each feature's mean.
    loss_curve_ : ndarray of shape (n_iter_,)
        The kept network's training loss in each epoch, in scaled units.
    validation_curve_ : ndarray of shape (n_iter_,) or None
        Its held-out loss in each epoch. It is None without `early_stopping`.
    init_losses_ : ndarray of shape (n_init,)
        The best loss of each network, on the held-out samples if there are any.
    n_iter_ : int
        The epochs that the kept network ran.
    n_features_in_ : int
        The number of features in the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The features' names. It exists only if the training data's columns were named by text.

    Warns
    -----
    ConvergenceWarning
        If the kept network reached `max_iter` with `early_stopping`.
    UserWarning
        If new data has NaN but the training data had none. `mean_` then stands in for it.

    See Also
    --------
    MBPClassifier : The same network for classes.
    MLPRegressor : For large networks and wide data.

    Notes
    -----
    If `fit` sees any NaN, each feature passes through a unit `tanh(w * x + b)` that gives 0 where
    the value is missing. This is the Neural Selective Input Model. A feature that is constant in
    training, or always missing, is ignored. Infinity is refused.

    Each feature's range is mapped to that from -1 to 1, so a wild outlier squeezes the other values
    together: clip it, or take logarithms. Features whose spread is tiny beside their size, such as
    timestamps, need `dtype="float64"`.

    Each weight has its own adaptive step size. If the error rises, the best weights come back and
    the step sizes are halved. Training is chaotic, so another device or type gives another network
    after some hundred epochs.

    The data is held dense in the device's memory, with up to four working copies. A GPU is quickest
    when the network fits in shared memory: about 25,000 weights on an H100. For wide data, such as
    images, use an MLP. There is no `sample_weight` or `partial_fit`.

    References
    ----------
    N. Lopes and B. Ribeiro (2009). GPU implementation of the Multiple Back-Propagation algorithm.
    Intelligent Data Engineering and Automated Learning, Lecture Notes in Computer Science 5788.
    https://doi.org/10.1007/978-3-642-04394-9_55

    Examples
    --------
    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.linspace(0, 100, 101)[:, None]
    >>> model = wf.MBPRegressor((8,), max_iter=200, early_stopping=False, random_state=0)
    >>> model.fit(x, x[:, 0] ** 2).score(x, x[:, 0] ** 2) > 0.99
    True
    """

    _fitted_attributes = (*BaseMBP._fitted_attributes, "target_center_", "target_scale_")
    _linear_outputs = True

    def fit(self, X: Any, y: Any) -> Self:
        """Train `n_init` networks, and keep the best.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy. NaN is a missing value.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The values to predict.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._fitting(X, fresh=True) as x:
            values = torch.tensor(np.ascontiguousarray(as_targets(y, len(x), numeric=True)))
            scaling = to_unit_range(values := values.view(len(x), -1))
            varies = (values != values[0]).any(0)
            self.target_center_, scale = map(on_host, scaling)
            self.target_scale_ = scale * on_host(varies)
            self._fit(x, scaling.transform(values).to(x), np.zeros(len(x)))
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
        outputs = self._map_blocks(X, self._network, torch.float64).squeeze(1).numpy(force=True)
        return self.target_center_ + self.target_scale_ * outputs

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        scaling = [self.target_center_, self.target_scale_]
        require_shapes("the targets' scaling", scaling, [self.intercepts_[-1].shape] * 2)
