from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.base.network import hidden_widths, restore_moments
from warpfit.estimators.base.on_device import on_host, require_shapes
from warpfit.estimators.base.unsupervised import UnsupervisedNetwork
from warpfit.ops.layers.sparse import Inputs
from warpfit.runtime.device import choose_device
from warpfit.runtime.memory import require, working_on
from warpfit.runtime.precision import Precision
from warpfit.solvers.networks.boltzmann import BoltzmannMachine
from warpfit.solvers.networks.layer import Layer, propagate
from warpfit.solvers.networks.memory import require_network_memory
from warpfit.solvers.networks.steps import Optimiser

_SOLVERS = ("sgd", "adam", "adaptive")


def _device_generator(host: np.random.RandomState, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(host.randint(2**31)))


@dataclass(eq=False, repr=False, kw_only=True)
class BaseRBM(UnsupervisedNetwork):
    """The parameters that `RBM` and `DBN` share."""

    visible: str = "auto"
    gibbs_steps: int = 1
    persistent: bool = False
    solver: str = "sgd"
    learning_rate: float | str = "auto"
    momentum: float = 0.5
    alpha: float = 0.0
    batch_size: int | str = "auto"
    n_iter: int | str = "auto"
    random_state: Any = None
    verbose: int = 0
    dtype: Any = "float32"
    precision: Precision = "highest"
    device: str | torch.device = "auto"

    def _chain_options(self) -> tuple[int, bool]:
        steps = checks.at_least(self.gibbs_steps, "gibbs_steps", 1)
        return steps, checks.flag(self.persistent, "persistent")


@dataclass(eq=False, repr=False)
class RBM(BaseRBM):
    """A restricted Boltzmann machine, on a GPU or a CPU.

    It learns binary hidden features of the data without labels, by contrastive divergence (CD). CD
    samples the hidden units, and keeps the visible ones as means. The attributes follow
    scikit-learn's `BernoulliRBM`, but the visible units may also be Gaussian.

    Parameters
    ----------
    n_components : int, default=256
        The number of hidden units.
    visible : {"auto", "bernoulli", "gaussian"}, default="auto"
        The kind of input unit. "bernoulli" needs values from 0 to 1. "gaussian" takes any, and
        standardises each feature. "auto" is "bernoulli" if the data allows it.
    gibbs_steps : int, default=1
        The Gibbs steps in each update: the k of CD-k.
    persistent : bool, default=False
        Whether the Gibbs chains run on from one update to the next, rather than start at the data.
        They then sample the visible units too, and the model makes better samples.
    solver : {"sgd", "adam", "adaptive"}, default="sgd"
        The optimiser. "adaptive" gives each weight a step size, which starts at `learning_rate`. It
        grows by a factor of 1.2 while the gradient keeps its sign, and otherwise shrinks by 0.8,
        within 1e-6 and 10. Noise shrinks it, so use large batches.
    learning_rate : float or "auto", default="auto"
        "auto" is 0.001 for "adam". For the others it is `1 - momentum` times a base rate, which
        persistent chains halve. That is 0.2 for Bernoulli units, and for Gaussian ones the lesser
        of 0.02 and `2 / n_components`.
    momentum : float, default=0.5
        The momentum of "sgd" and "adaptive", from 0 to below 1.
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
    components_ : ndarray of shape (n_components, n_features)
        The weights between the hidden and the visible units.
    intercept_hidden_ : ndarray of shape (n_components,)
        The hidden units' biases.
    intercept_visible_ : ndarray of shape (n_features,)
        The visible units' biases.
    h_samples_ : ndarray of shape (n_chains, n_components)
        The hidden states of the persistent chains. It has no rows without `persistent`.
    loss_curve_ : list of float
        The mean squared error of reconstruction after each epoch, on at most 512 samples.
    n_iter_ : int
        The epochs so far, with those of `partial_fit`.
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
    DBN : A stack of RBMs.
    MLPClassifier : Its `pretrain="rbm"` starts a network from RBMs.

    Notes
    -----
    The training data is held in the device's memory. Sparse input stays sparse there, and each
    batch is made dense. NaN and infinity are refused. On a GPU, the first fit with each solver and
    type compiles a kernel, for about ten seconds.

    References
    ----------
    G. E. Hinton (2002). Training products of experts by minimizing contrastive divergence. Neural
    Computation 14(8), 1771–1800. https://doi.org/10.1162/089976602760128018

    Examples
    --------
    The machine finds a pattern that it has seen likelier than one that it has not.

    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.tile([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]], (50, 1))
    >>> rbm = wf.RBM(4, learning_rate=0.5, n_iter=20, random_state=0).fit(x)
    >>> seen, unseen = rbm.score_samples([[1, 1, 1, 0, 0, 0], [1, 0, 1, 0, 1, 0]])
    >>> bool(seen > -1), bool(unseen < -5)
    (True, True)
    >>> rbm.transform(x).shape
    (100, 4)
    """

    _fitted_attributes = (
        *(
            *UnsupervisedNetwork._fitted_attributes,
            "components_",
            "intercept_hidden_",
            "intercept_visible_",
        ),
        *("h_samples_", "_moments", "_steps", "_seed", "_calls"),
    )

    n_components: int = 256

    def _weights_and_biases(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        return [self.components_.T], [self.intercept_hidden_]

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _encoders(self, template: Inputs) -> list[Layer]:
        biases = self.intercept_hidden_, self.intercept_visible_
        return [Layer.of(self.components_.T, biases[0], "logistic", template, biases[1])]

    def _machine(self, template: Inputs) -> BoltzmannMachine:
        return BoltzmannMachine(self._encoders(template)[0], self._gaussian)

    def _next_generator(self) -> np.random.RandomState:
        """Each call draws anew, also after the model is saved and loaded."""
        self._calls += 1
        return np.random.RandomState([self._seed, self._calls])

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train a new machine for `n_iter` epochs.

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
        return self._fit(X, fresh=True, one_epoch=False)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Train for one more epoch, on these samples.

        The first call settles `visible_`, `mean_` and `scale_`, so give it typical data.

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
        return self._fit(X, fresh=not hasattr(self, "components_"), one_epoch=True)

    def _fit(self, X: Any, *, fresh: bool, one_epoch: bool) -> Self:
        width, chain = checks.at_least(self.n_components, "n_components", 1), self._chain_options()
        with self._fitting(X, fresh=fresh) as x:
            settings = self._settings(_SOLVERS)
            require_network_memory([x.shape[1], width], settings.batch_for(len(x)), x)
            x = self._visible_units(x, fresh=fresh)
            if fresh:
                self._seed, self._calls = int(legacy_generator(self.random_state).randint(2**31)), 0
                machine = BoltzmannMachine.start(x, width, self._gaussian, self._next_generator())
                self.loss_curve_ = []
            elif width != len(self.components_):
                raise ValueError("n_components cannot change once the model is fitted. Fit afresh")
            else:
                machine = self._machine(x)
                machine.optimiser = Optimiser(settings.rule, 0.0)
                restore_moments(machine.optimiser, self._moments, self._steps, [machine.layer])
                machine.chains = machine.chains.new_tensor(self.h_samples_)
            settings = replace(settings, epochs=1, progress=False) if one_epoch else settings
            curve = machine.train("RBM", x, settings, self._next_generator(), *chain)
            self.loss_curve_ = self.loss_curve_ + curve
            self._store_machine(machine)
        return self

    def _store_machine(self, machine: BoltzmannMachine) -> None:
        layer, optimiser, self.n_iter_ = machine.layer, machine.optimiser, len(self.loss_curve_)
        assert optimiser is not None
        self.components_, self.h_samples_ = on_host(layer.weights), on_host(machine.chains)
        self.intercept_hidden_ = on_host(layer.bias)
        self.intercept_visible_ = on_host(layer.input_bias)
        self._moments, self._steps = [on_host(optimiser.moments[0])], optimiser.steps

    def gibbs(self, v: Any, *, n_steps: int = 1) -> Any:
        """Take Gibbs steps: draw the hidden units from the visible ones, then new visible ones.

        Each call draws anew, from a stream that the fit's `random_state` began.

        Parameters
        ----------
        v : array-like or sparse matrix of shape (n_samples, n_features)
            The visible states to start from, in the data's units.
        n_steps : int, default=1
            The number of steps.

        Returns
        -------
        array of shape (n_samples, n_features)
            The new visible states, in the data's units. A torch or CuPy array for such input, and
            otherwise NumPy.
        """
        steps = checks.at_least(n_steps, "n_steps", 1)

        def prepare(template: Tensor) -> Callable[[Tensor], Tensor]:
            machine = self._machine(template)
            generator = _device_generator(self._next_generator(), template.device)
            return lambda x: self._unstandardised(
                machine.gibbs(self._standardised(x), steps, generator)
            )

        return like(self._map_dense_blocks(v, prepare), v)

    def score_samples(self, X: Any) -> Any:
        """Compute the log pseudo-likelihood of each sample.

        That is the sum, over the features, of the log probability of the feature given all the
        others. scikit-learn estimates it from one random feature, but here it is exact. It takes a
        term for each weight and sample, or some thirty for Gaussian units, so on a CPU score a few
        thousand samples at most.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        array of shape (n_samples,)
            The scores, in float64. Higher is likelier. A torch or CuPy array for such input, and
            otherwise NumPy.
        """

        def prepare(template: Tensor) -> Callable[[Tensor], Tensor]:
            machine = self._machine(template)
            log_jacobian = float(np.log(self.scale_, dtype=float).sum())
            return lambda x: machine.pseudo_likelihood(self._standardised(x)) - log_jacobian

        # In float64, since each term is a small difference of large sums.
        return like(self._map_dense_blocks(X, prepare, torch.float64), X)

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        hidden, visible = self.components_.shape
        arrays = [self.intercept_visible_, self.h_samples_, *self._moments]
        moments = len(self._moments[0]), hidden + 1, visible + 1
        require_shapes("the state", arrays, [(visible,), (len(self.h_samples_), hidden), moments])


@dataclass(eq=False, repr=False)
class DBN(BaseRBM):
    """A deep belief network, on a GPU or a CPU.

    It is a stack of restricted Boltzmann machines. Each is trained by contrastive divergence (CD)
    on the hidden probabilities of the one below. The options hold for every layer, except that only
    the first can have Gaussian inputs.

    Parameters
    ----------
    hidden_layer_sizes : int or sequence of int, default=(256, 256)
        The number of hidden units in each layer, from the bottom.
    visible : {"auto", "bernoulli", "gaussian"}, default="auto"
        The kind of input unit. "bernoulli" needs values from 0 to 1. "gaussian" takes any, and
        standardises each feature. "auto" is "bernoulli" if the data allows it.
    gibbs_steps : int, default=1
        The Gibbs steps in each update: the k of CD-k.
    persistent : bool, default=False
        Whether the Gibbs chains run on from one update to the next, rather than start at the data.
        They then sample the visible units too, and the model makes better samples.
    solver : {"sgd", "adam", "adaptive"}, default="sgd"
        The optimiser. "adaptive" gives each weight a step size, which starts at `learning_rate`. It
        grows by a factor of 1.2 while the gradient keeps its sign, and otherwise shrinks by 0.8,
        within 1e-6 and 10. Noise shrinks it, so use large batches.
    learning_rate : float or "auto", default="auto"
        "auto" is 0.001 for "adam". For the others it is `1 - momentum` times a base rate, which
        persistent chains halve. That is 0.2 for Bernoulli units, and for Gaussian ones the lesser
        of 0.02 and 2 over the layer's width.
    momentum : float, default=0.5
        The momentum of "sgd" and "adaptive", from 0 to below 1.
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
        Each layer's weights, of shape (inputs, outputs).
    intercepts_ : list of ndarray
        The biases of each layer's hidden units.
    intercepts_visible_ : list of ndarray
        The biases of each layer's visible units.
    loss_curve_ : list of float
        The mean squared error of reconstruction after each epoch, on at most 512 samples, layer
        after layer.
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
    RBM : One layer.
    MLPClassifier : Its `pretrain="rbm"` goes on to train such a stack on labels.

    Notes
    -----
    The training data is held in the device's memory. Sparse input stays sparse there, and each
    batch is made dense. NaN and infinity are refused. On a GPU, the first fit with each solver and
    type compiles a kernel, for about ten seconds.

    References
    ----------
    G. E. Hinton, S. Osindero and Y.-W. Teh (2006). A fast learning algorithm for deep belief nets.
    Neural Computation 18(7), 1527–1554. https://doi.org/10.1162/neco.2006.18.7.1527

    Examples
    --------
    The network's samples are the two patterns that it was trained on.

    >>> import numpy as np
    >>> import warpfit as wf
    >>> x = np.tile([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]], (50, 1))
    >>> dbn = wf.DBN((8, 4), learning_rate=0.5, n_iter=15, random_state=0).fit(x)
    >>> np.unique(dbn.sample(20, n_steps=20).round().astype(int), axis=0).tolist()
    [[0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0]]
    """

    _fitted_attributes = (
        *UnsupervisedNetwork._fitted_attributes,
        "coefs_",
        "intercepts_",
        "intercepts_visible_",
    )

    hidden_layer_sizes: Any = (256, 256)

    @property
    def _n_features_out(self) -> int:
        return len(self.intercepts_[-1])

    def _encoders(self, template: Inputs) -> list[Layer]:
        parts = zip(self.coefs_, self.intercepts_, self.intercepts_visible_, strict=True)
        return [Layer.of(weights, up, "logistic", template, down) for weights, up, down in parts]

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train each layer in turn, for `n_iter` epochs.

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
        widths, chain = hidden_widths(self.hidden_layer_sizes, least=1), self._chain_options()
        with self._fitting(X, fresh=True) as x:
            settings, generator = self._settings(_SOLVERS), legacy_generator(self.random_state)
            require_network_memory([x.shape[1], *widths], 0, x)
            x, layers, self.loss_curve_ = self._visible_units(x), list[Layer](), []
            for i, width in enumerate(widths):
                x = propagate(layers[-1:], x) if layers else x
                machine = BoltzmannMachine.start(x, width, self._gaussian and not layers, generator)
                title = f"DBN, layer {i + 1}"
                self.loss_curve_ += machine.train(title, x, settings, generator, *chain)
                layers.append(machine.layer)
            self._store_layers(layers)
            self.intercepts_visible_ = [on_host(layer.input_bias) for layer in layers]
            self.n_iter_ = settings.epochs_for(len(x))
        return self

    def sample(
        self, n_samples: int = 1, *, n_steps: int = 1000, random_state: Any = None
    ) -> np.ndarray:
        """Generate new samples.

        It runs a Gibbs chain for each in the top RBM, and then draws down through the stack. A fit
        with `persistent=True` makes better samples.

        Parameters
        ----------
        n_samples : int, default=1
            The number of samples.
        n_steps : int, default=1000
            The Gibbs steps of each chain.
        random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
            Seeds the draws. None takes the model's own `random_state`.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The means of the visible units, in the data's units.
        """
        check_is_fitted(self)
        count = checks.at_least(n_samples, "n_samples", 1)
        steps = checks.at_least(n_steps, "n_steps", 1)
        host = legacy_generator(self.random_state if random_state is None else random_state)
        device, dtype = choose_device(self._device_after_fit), self._fitted_dtype
        widest = max(max(weights.shape) for weights in self.coefs_)
        require(4 * count * widest * dtype.itemsize, device, "Draw fewer samples at once")
        with working_on(device):
            generator = _device_generator(host, device)
            layers = self._encoders(torch.empty(0, dtype=dtype, device=device))
            machines = [
                BoltzmannMachine(layer, self._gaussian and i == 0) for i, layer in enumerate(layers)
            ]
            top = machines[-1]
            state = top.layer.bias.sigmoid().expand(count, -1).bernoulli(generator=generator)
            for _ in range(steps):
                state = top.draw_hidden(top.draw_visible(state, generator), generator)
            for machine in machines[:0:-1]:
                state = machine.draw_visible(state, generator)
            return on_host(self._unstandardised(machines[0].visible_means(state)))

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        shapes = [weights.shape[:1] for weights in self.coefs_]
        require_shapes("intercepts_visible_", self.intercepts_visible_, shapes)
