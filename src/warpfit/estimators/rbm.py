from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import like
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.base.dense import on_host, require_shapes
from warpfit.estimators.base.network import restore_moments, widths_of
from warpfit.estimators.base.unsupervised import Encoder
from warpfit.runtime.device import choose_device
from warpfit.runtime.memory import require, working_on
from warpfit.runtime.precision import Precision
from warpfit.solvers.networks.boltzmann import BoltzmannMachine
from warpfit.solvers.networks.health import require_room
from warpfit.solvers.networks.layer import Layer, propagate
from warpfit.solvers.networks.steps import Optimiser

_SOLVERS = ("sgd", "adam", "adaptive")


def _chain_options(model: Any) -> tuple[int, bool]:
    steps = checks.at_least(model.gibbs_steps, "gibbs_steps", 1)
    return steps, checks.flag(model.persistent, "persistent")


def _device_generator(host: np.random.RandomState, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(host.randint(2**31)))


class RBM(Encoder):
    """A restricted Boltzmann machine with binary hidden units, on a GPU or a CPU.

    See docs/pretraining.md.

    Args:
        visible: "bernoulli" for values from 0 to 1, "gaussian" for any, or "auto".
        gibbs_steps: The k of CD-k.
        persistent: Whether the chains run on from step to step, rather than start at the data.
        solver: "sgd" with momentum, "adam", or "adaptive" for a step size for each weight.
        alpha: The L2 penalty, scaled as in `MLPClassifier`.
        n_iter: Epochs.
        verbose, dtype, precision, device: As for `MLPClassifier`.
    """

    _fitted = (
        *(*Encoder._fitted, "components_", "intercept_hidden_", "intercept_visible_"),
        *("h_samples_", "_moments", "_steps", "_seed", "_calls"),
    )

    def __init__(
        self,
        n_components: int = 256,
        *,
        visible: str = "auto",
        gibbs_steps: int = 1,
        persistent: bool = False,
        solver: str = "sgd",
        learning_rate: float | str = "auto",
        momentum: float = 0.5,
        alpha: float = 0.0,
        batch_size: int | str = "auto",
        n_iter: int | str = "auto",
        random_state: Any = None,
        verbose: int = 0,
        dtype: Any = "float32",
        precision: Precision = "highest",
        device: str | torch.device = "auto",
    ) -> None:
        self._keep_parameters(locals())

    def _stack(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        return [self.components_.T], [self.intercept_hidden_]

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _encoders(self, template: Tensor) -> list[Layer]:
        biases = self.intercept_hidden_, self.intercept_visible_
        return [Layer.of(self.components_.T, biases[0], "logistic", template, biases[1])]

    def _machine(self, template: Tensor) -> BoltzmannMachine:
        return BoltzmannMachine(self._encoders(template)[0], self._gaussian)

    def _next_generator(self) -> np.random.RandomState:
        """Each call draws anew, also after the model is saved and loaded."""
        self._calls += 1
        return np.random.RandomState([self._seed, self._calls])

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train for `n_iter` epochs on `X (samples, features)`."""
        return self._fit(X, fresh=True, once=False)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Train for one more epoch on `X`. The first call settles the visible units and scaling."""
        return self._fit(X, fresh=not hasattr(self, "components_"), once=True)

    def _fit(self, X: Any, *, fresh: bool, once: bool) -> Self:
        width, chain = checks.at_least(self.n_components, "n_components", 1), _chain_options(self)
        with self._fitting(X, fresh=fresh) as x:
            settings, x = self._settings(_SOLVERS), self._visible_units(x, fresh=fresh)
            if fresh:
                self._seed, self._calls = int(legacy_generator(self.random_state).randint(2**31)), 0
                machine = BoltzmannMachine.start(x, width, self._gaussian, self._next_generator())
                self.loss_curve_ = []
            elif width != len(self.components_):
                raise ValueError("n_components cannot change once the model is fitted. Fit afresh")
            else:
                machine = self._machine(x)
                machine.optimiser = Optimiser(settings.rule, 0.0)
                restore_moments(machine.optimiser, self._moments, self._steps, x)
                machine.chains = x.new_tensor(self.h_samples_)
            settings = replace(settings, epochs=1, show=False) if once else settings
            curve = machine.train("RBM", x, settings, self._next_generator(), *chain)
            self.loss_curve_ = self.loss_curve_ + curve
            self._keep(machine)
        return self

    def _keep(self, machine: BoltzmannMachine) -> None:
        layer, optimiser, self.n_iter_ = machine.layer, machine.optimiser, len(self.loss_curve_)
        assert optimiser is not None
        self.components_, self.h_samples_ = on_host(layer.weights), on_host(machine.chains)
        self.intercept_hidden_ = on_host(layer.bias)
        self.intercept_visible_ = on_host(layer.input_bias)
        self._moments, self._steps = [on_host(optimiser.moments[0])], optimiser.steps

    def gibbs(self, v: Any, *, n_steps: int = 1) -> Any:
        """Draw the hidden units from each row of `v`, then new visible ones, `n_steps` times."""
        steps = checks.at_least(n_steps, "n_steps", 1)

        def prepare(template: Tensor) -> Callable[[Tensor], Tensor]:
            machine = self._machine(template)
            generator = _device_generator(self._next_generator(), template.device)
            return lambda x: self._in_users_units(
                machine.gibbs(self._standardised(x), steps, generator)
            )

        return like(self._mapped(v, prepare), v)

    def score_samples(self, X: Any) -> Any:
        """Each row's pseudo-likelihood: the sum of log p(feature | the others), not an estimate."""

        def prepare(template: Tensor) -> Callable[[Tensor], Tensor]:
            machine = self._machine(template)
            stretch = float(np.log(self.scale_, dtype=float).sum())
            return lambda x: machine.pseudo_likelihood(self._standardised(x)) - stretch

        return like(self._mapped(X, prepare, torch.float64), X)  # large sums cancel in its terms

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        hidden, visible = self.components_.shape
        arrays = [self.intercept_visible_, self.h_samples_, *self._moments]
        moments = len(self._moments[0]), hidden + 1, visible + 1
        require_shapes("the state", arrays, [(visible,), (len(self.h_samples_), hidden), moments])


class DBN(Encoder):
    """A deep belief network: RBMs, each trained on the hidden probabilities of the one below.

    It takes the parameters of `RBM`, which hold for every layer. See docs/pretraining.md.
    """

    _fitted = (*Encoder._fitted, "coefs_", "intercepts_", "intercepts_visible_")

    def __init__(
        self,
        hidden_layer_sizes: Any = (256, 256),
        *,
        visible: str = "auto",
        gibbs_steps: int = 1,
        persistent: bool = False,
        solver: str = "sgd",
        learning_rate: float | str = "auto",
        momentum: float = 0.5,
        alpha: float = 0.0,
        batch_size: int | str = "auto",
        n_iter: int | str = "auto",
        random_state: Any = None,
        verbose: int = 0,
        dtype: Any = "float32",
        precision: Precision = "highest",
        device: str | torch.device = "auto",
    ) -> None:
        self._keep_parameters(locals())

    @property
    def _n_features_out(self) -> int:
        return len(self.intercepts_[-1])

    def _encoders(self, template: Tensor) -> list[Layer]:
        parts = zip(self.coefs_, self.intercepts_, self.intercepts_visible_, strict=True)
        return [Layer.of(weights, up, "logistic", template, down) for weights, up, down in parts]

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train each layer in turn for `n_iter` epochs on `X (samples, features)`."""
        widths, chain = widths_of(self.hidden_layer_sizes, least=1), _chain_options(self)
        with self._fitting(X, fresh=True) as x:
            settings, generator = self._settings(_SOLVERS), legacy_generator(self.random_state)
            require_room([x.shape[1], *widths], 0, x)
            x, layers, self.loss_curve_ = self._visible_units(x), list[Layer](), []
            for i, width in enumerate(widths):
                x = propagate(layers[-1:], x) if layers else x
                machine = BoltzmannMachine.start(x, width, self._gaussian and not layers, generator)
                title = f"DBN, layer {i + 1}"
                self.loss_curve_ += machine.train(title, x, settings, generator, *chain)
                layers.append(machine.layer)
            self._keep_layers(layers)
            self.intercepts_visible_ = [on_host(layer.input_bias) for layer in layers]
            self.n_iter_ = settings.epochs_for(len(x))
        return self

    def sample(
        self, n_samples: int = 1, *, n_steps: int = 1000, random_state: Any = None
    ) -> np.ndarray:
        """Run the top RBM's chains for `n_steps`, draw down the stack, and give the inputs' means.

        Without a `random_state`, the model's own is used.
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
            return on_host(self._in_users_units(machines[0].visible_means(state)))

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        shapes = [weights.shape[:1] for weights in self.coefs_]
        require_shapes("intercepts_visible_", self.intercepts_visible_, shapes)
