from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.base.network import HIDDEN_ACTIVATIONS, for_each_layer, hidden_widths
from warpfit.estimators.base.unsupervised import UnsupervisedNetwork
from warpfit.ops.layers.passes import Noise
from warpfit.ops.layers.sparse import Inputs
from warpfit.runtime.precision import Precision
from warpfit.solvers.networks.autoencoder import train_layer, train_stack
from warpfit.solvers.networks.layer import Layer, propagate
from warpfit.solvers.networks.memory import require_network_memory


@dataclass(eq=False, repr=False)
class DenoisingAutoencoder(UnsupervisedNetwork):
    """A stacked denoising autoencoder, on a GPU or a CPU.

    Each layer learns to rebuild its input from a corrupted copy, and is trained on the output of
    the one below. A stack of several is then trained as a whole, for `n_iter` more epochs, with a
    decoder of its own. The loss is the cross-entropy for Bernoulli units, and otherwise half the
    squared error, summed over the features.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int, default=(256,)
        The number of units in each layer of the encoder. The decoder mirrors it.
    activation : {"relu", "tanh", "logistic", "identity"} or list, default="relu"
        The hidden units' function: one for all layers, or a list with one for each.
    visible : {"auto", "bernoulli", "gaussian"}, default="auto"
        The kind of input unit. "bernoulli" needs values from 0 to 1. "gaussian" takes any, and
        standardises each feature. "auto" is "bernoulli" if the data allows it.
    noise : {"auto", "mask", "gaussian"}, default="auto"
        How the input is corrupted. "mask" sets some inputs to 0, which is the mean for Gaussian
        units. "gaussian" adds noise. "auto" masks Bernoulli units, and adds noise to Gaussian ones.
    noise_level : float, default=0.3
        The share of the inputs that is masked, or the standard deviation of the noise that is added
        after scaling.
    tied : bool, default=True
        Whether a layer decodes with the transpose of its own weights, while it is trained alone.
    solver : {"adam", "sgd"}, default="adam"
        The optimiser.
    learning_rate : float or "auto", default="auto"
        The step size. "auto" is 0.001.
    momentum : float, default=0.9
        The momentum of "sgd", from 0 to below 1.
    alpha : float, default=0.0
        The L2 penalty on the weights. It is divided by the batch's size.
    batch_size : int or "auto", default="auto"
        The samples in a mini-batch. "auto" is a hundredth of the samples, from 10 to 128.
    n_iter : int or "auto", default="auto"
        The epochs for each layer, which are all run. "auto" is as many as make 3,000 steps, from 10
        to 300.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the first weights, the batches and the noise. An int gives the same draws in training
        on every device.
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
        Each layer's weights, of shape (inputs, outputs): the encoder's, then the decoder's.
    intercepts_ : list of ndarray
        Each layer's biases, in the same order.
    activations_ : list of str
        Each layer's activation, in the same order.
    loss_curve_ : list of float
        The mean loss of each epoch: layer after layer, and then for a stack as a whole.
    n_iter_ : int
        The epochs of each layer.
    visible_ : str
        The kind of input unit that was used: "bernoulli" or "gaussian".
    mean_ : ndarray of shape (n_features,)
        The features' means, or zeros for Bernoulli units.
    scale_ : ndarray of shape (n_features,)
        The features' standard deviations, or ones for Bernoulli units. The weights act on
        `(X - mean_) / scale_`.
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
        If the loss blows up but stays finite. Lower `learning_rate`.
    UserWarning
        If a model with Bernoulli units is given new data below -1 or above 2.

    See Also
    --------
    DBN : A stack that can also generate samples.
    MLPClassifier : Its `pretrain="autoencoder"` starts a network from such layers.

    Notes
    -----
    The training data is held in the device's memory. Sparse input stays sparse there, and each
    batch is made dense. NaN and infinity are refused. On a GPU, the first fit with each solver and
    type compiles a kernel, for about ten seconds.

    References
    ----------
    P. Vincent, H. Larochelle, Y. Bengio and P.-A. Manzagol (2008). Extracting and composing robust
    features with denoising autoencoders. Proceedings of the 25th International Conference on
    Machine Learning, 1096–1103. https://doi.org/10.1145/1390156.1390294

    Examples
    --------
    The model fills the gap in a pattern that it knows.

    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.tile([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]], (50, 1))
    >>> model = wf.DenoisingAutoencoder((8,), learning_rate=0.02, n_iter=10, random_state=0)
    >>> model.fit(x).reconstruct([[1, 0, 1, 0, 0, 0]]).round().tolist()
    [[1.0, 1.0, 1.0, 0.0, 0.0, 0.0]]
    """

    _fitted_attributes = (
        *UnsupervisedNetwork._fitted_attributes,
        "coefs_",
        "intercepts_",
        "activations_",
    )

    hidden_layer_sizes: Any = (256,)
    _: KW_ONLY
    activation: Any = "relu"
    visible: str = "auto"
    noise: str = "auto"
    noise_level: float = 0.3
    tied: bool = True
    solver: str = "adam"
    learning_rate: float | str = "auto"
    momentum: float = 0.9
    alpha: float = 0.0
    batch_size: int | str = "auto"
    n_iter: int | str = "auto"
    random_state: Any = None
    verbose: int = 0
    dtype: Any = "float32"
    precision: Precision = "highest"
    device: str | torch.device = "auto"

    @property
    def _n_features_out(self) -> int:
        return len(self.coefs_[len(self.coefs_) // 2])

    def _encoders(self, template: Inputs) -> list[Layer]:
        return self._layers(self.activations_[: len(self.coefs_) // 2], template)

    def _corruption(self) -> Noise:
        kind = checks.one_of(self.noise, "noise", ["auto", "mask", "gaussian"])
        if kind == "gaussian" or (kind == "auto" and self._gaussian):
            return Noise("gaussian", 0, checks.non_negative(self.noise_level, "noise_level"))
        return Noise("drop", 0, checks.below_one(self.noise_level, "noise_level"))

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train each layer in turn, and then a stack of several as a whole.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : None, default=None
            Ignored. It is there for scikit-learn's pipelines.

        Returns
        -------
        self
            The fitted estimator.
        """
        widths = hidden_widths(self.hidden_layer_sizes, least=1)
        tied = checks.flag(self.tied, "tied")
        activations = for_each_layer(self.activation, "activation", HIDDEN_ACTIVATIONS, len(widths))
        with self._fitting(X, fresh=True) as x:
            settings = self._settings(["adam", "sgd"])
            generator = legacy_generator(self.random_state)
            stack = [x.shape[1], *widths]
            decoded = [] if tied and len(widths) == 1 else stack[-2::-1]
            require_network_memory(stack + decoded, settings.batch_for(len(x)), x)
            inputs = x = self._visible_units(x)
            noise, output = self._corruption(), "identity" if self._gaussian else "logistic"
            encoders, decoders, self.loss_curve_ = list[Layer](), list[Layer](), []
            for i, (width, activation) in enumerate(zip(widths, activations, strict=True)):
                inputs = propagate(encoders[-1:], inputs) if encoders else x
                encoders.append(Layer.random(inputs.shape[1], width, activation, generator, x))
                setting = encoders[-1], inputs, output, noise, settings, generator
                decoder, curve = train_layer(f"autoencoder, layer {i + 1}", *setting, tied=tied)
                if i and activations[i - 1] == "relu":  # what it rebuilds is never negative
                    decoder.activation = "relu"
                decoders.insert(0, decoder)
                self.loss_curve_ += curve
                output = "logistic" if activation == "logistic" else "identity"
            layers = encoders + decoders
            if len(widths) > 1:
                self.loss_curve_ += train_stack(
                    "autoencoder", layers, x, noise, settings, generator
                )
            self._store_layers(layers)
            self.activations_ = [layer.activation for layer in layers]
            self.n_iter_ = settings.epochs_for(len(x))
        return self

    def reconstruct(self, X: Any) -> Any:
        """Encode each sample, and decode it again.

        A model that learnt from masked input expects it, and so overshoots a little on clean input.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        array of shape (n_samples, n_features)
            The reconstructions, in the data's units. A torch or CuPy array for such input, and
            otherwise NumPy.
        """

        def prepare(template: Tensor) -> Callable[[Tensor], Tensor]:
            layers = self._layers(self.activations_, template)
            return lambda x: self._unstandardised(propagate(layers, self._standardised(x)))

        return like(self._map_dense_blocks(X, prepare), X)

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        outputs = len(self.intercepts_[-1])
        if len(self.activations_) != len(self.coefs_) or self.n_features_in_ != outputs:
            raise ValueError("the activations or the outputs do not match the layers")
