"""`NES`: train a module by forward passes alone."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from warpfit.data.inputs import checks
from warpfit.nn.nes.batching import Loss, LossFunction
from warpfit.nn.nes.on_any import OnAnyWeights
from warpfit.nn.nes.on_outputs import OnOutputs
from warpfit.nn.nes.on_weights import OnStackWeights
from warpfit.nn.nes.rules import Adam, Natural
from warpfit.nn.nes.stack import Stack, as_stack
from warpfit.nn.nes.trial import MOST_TRIALS, Estimator, Trial
from warpfit.ops.perturb.noise import Noise
from warpfit.runtime.device import KERNEL_DTYPES
from warpfit.runtime.memory import parse_budget, working_on

_SETTINGS = "_module", "_loss", "_pairs", "_sigma", "_natural", "_sigma_lr", "_noise", "_budget"


def _describe(value: Any) -> tuple[Any, ...]:
    leaves = [value] if isinstance(value, Tensor) else tree_leaves(value)
    return tuple((x.shape, x.dtype) for x in leaves if isinstance(x, Tensor))


def _identities(module: nn.Module) -> tuple[Any, ...]:
    return tuple((id(x), x.requires_grad) for x in (*module.parameters(), *module.buffers()))


class NES(torch.optim.Optimizer):
    """Natural evolution strategies: estimate the gradient from the losses of noisy copies.

    It works with any module and any loss, differentiable or not. Schedulers and `state_dict` work
    as for other optimisers. See docs/nes.md.

    Args:
        loss_fn: Called as `loss_fn(output, y)`. It returns a number, or one for each sample.
        population: The evaluations of the loss in a step, in opposite pairs.
        sigma: The standard deviation of the noise.
        lr: By default 0.003 for Adam, and 0.1 / sigma² for natural steps.
        solver: "adam", or "natural", which also adapts each weight's sigma at the rate `sigma_lr`.
        noise: Where it goes: "weights", or "outputs" of layers, which has far less variance. That
            needs Adam, a `Sequential` of dense and Tucker layers, and a loss for each sample.
            "auto" takes it where it can.
        max_memory: Bytes, or a size such as "4GB", for the members that are evaluated together.
        random_state: By default the seed comes from PyTorch's generator.
    """

    def __init__(
        self,
        module: nn.Module,
        loss_fn: LossFunction,
        *,
        population: int = 256,
        sigma: float = 0.02,
        lr: float | None = None,
        solver: str = "adam",
        sigma_lr: float = 0.1,
        noise: str = "auto",
        max_memory: int | str | None = None,
        random_state: Any = None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}")
        if not callable(loss_fn):
            raise TypeError(f"loss_fn must be a function of (output, y), not {loss_fn!r}")
        if checks.at_least(population, "population", 2) % 2:
            raise ValueError(f"population is made of pairs, so it must be even, not {population}")
        self._module, self._loss, self._pairs = module, Loss(loss_fn), int(population) // 2
        self._sigma = checks.positive(sigma, "sigma")
        self._natural = checks.one_of(solver, "solver", ["adam", "natural"]) == "natural"
        self._sigma_lr = checks.non_negative(sigma_lr, "sigma_lr")
        self._noise = checks.one_of(noise, "noise", ["auto", "weights", "outputs"])
        if self._natural and noise == "outputs":
            raise ValueError("solver='natural' needs noise on the weights, not noise='outputs'")
        self._budget = parse_budget(max_memory)
        if lr is None:
            lr = 0.1 / self._sigma**2 if self._natural else 3e-3
        if not (parameters := [p for p in module.parameters() if p.requires_grad]):
            raise ValueError("the module has no parameters to train: none has requires_grad")
        super().__init__(parameters, {"lr": checks.non_negative(lr, "lr")})
        self._trials: dict[Any, Trial] = {}
        first = self._parameters()[0]
        if random_state is None:
            random_state = int(torch.randint(2**62, (), device="cpu"))
        state = self.state[first]
        state["step"], state["seed"] = 0, int(checks.generator(random_state).integers(2**32))
        size = sum(p.numel() for p in parameters)
        state["sigma"] = first.new_full((size,), self._sigma)
        state["moments"] = first.new_zeros(0 if self._natural else 2, size)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in _SETTINGS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too."""
        super().__setstate__(state)
        for trial in getattr(self, "_trials", {}).values():
            trial.close()
        self._trials = {}

    def _parameters(self) -> list[Tensor]:
        if len(self.param_groups) != 1:
            raise ValueError("NES trains its module's parameters as one group. Make a new NES")
        parameters = self.param_groups[0]["params"]
        if any(nn.parameter.is_lazy(p) for p in parameters):
            raise ValueError("the module has no weights yet. Call it once")
        kinds = {(p.dtype, p.device) for p in parameters}
        if len(kinds) > 1 or parameters[0].dtype not in KERNEL_DTYPES:
            found = sorted(f"{dtype} on {device}" for dtype, device in kinds)
            raise TypeError(
                f"the parameters must be all float32 or all float64, on one device: {found}"
            )
        return parameters

    def _lacking_for_outputs(self, stack: Stack | None, x: Any, y: Any) -> str:
        if stack is None:
            return (
                "a Sequential of Linear or TuckerLinear layers and plain activations, with no "
                "hooks, a tensor x that suits its first layer, and a loss that reads no parameters"
            )
        if self._pairs < len(stack.trained()):
            return f"a population of at least {2 * len(stack.trained())}, a pair for each layer"
        if not self._loss.is_by_sample(*stack.random_outputs(x), y):
            return (
                "a loss_fn that gives each sample a value of its own, as with reduction='none', "
                "and a tensor y with a row for each"
            )
        return ""

    def _estimator(self, stack: Stack | None, x: Any, y: Any) -> Estimator:
        parameters = self._parameters()
        if set(parameters) != {p for p in self._module.parameters() if p.requires_grad}:
            raise ValueError("the module's trainable parameters have changed. Make a new NES")
        if stack and self._loss.reads(parameters, self._module(x.clone()), y):
            stack = None
        if self._noise != "weights" and not self._natural:
            lacking = self._lacking_for_outputs(stack, x, y)
            if stack and not lacking:
                return OnOutputs(stack, parameters, len(x), self._pairs)
            if self._noise == "outputs":
                raise ValueError(f"noise='outputs' needs {lacking}")
        if stack and all(p.requires_grad for p in self._module.parameters()):
            return OnStackWeights(stack, parameters, len(x))
        return OnAnyWeights(self._module, parameters, self._loss, x, y)

    def _begin(self, stack: Stack | None, x: Any, y: Any) -> Trial:
        estimator, parameters = self._estimator(stack, x, y), self._parameters()
        first, state = parameters[0], self.state[parameters[0]]
        size = sum(p.numel() for p in parameters)
        if "moments" not in state or state["moments"].shape != (0 if self._natural else 2, size):
            raise ValueError("the loaded state is not that of an NES with this module and solver")
        state.update({name: state[name].to(first) for name in ("sigma", "moments")})
        sigma = state["sigma"]
        if not self._natural:
            sigma.fill_(self._sigma)
        key = first.new_zeros(1, dtype=torch.int32)
        noise = Noise(
            key, sigma[0] if isinstance(estimator, OnOutputs) else sigma, range(self._pairs)
        )
        common = parameters, first.new_zeros(size), first.new_zeros(())
        rule = (
            Natural(*common, noise, self._sigma_lr)
            if self._natural
            else Adam(*common, state["moments"])
        )
        return Trial(estimator, self._loss, noise, rule, x, self._budget)

    def step(self, x: Any, y: Any = None) -> float:  # type: ignore[override]
        """Move the weights by one batch, and return the population's mean loss on it.

        Each parameter's `grad` is left as the estimate. After an error, nothing has moved.
        """
        if callable(x):
            raise TypeError("NES takes a batch, as in step(x, y), and no closure")
        if isinstance(x, Tensor) and not x.numel():
            raise ValueError(f"the batch is empty: x has the shape {tuple(x.shape)}")
        parameters = self.param_groups[0]["params"]
        with torch.inference_mode(False), torch.no_grad(), working_on(parameters[0].device):
            stack = as_stack(self._module, x)
            places = tuple((p.data_ptr(), p.requires_grad) for p in parameters)
            parts = stack.signature() if stack else _identities(self._module)
            model = places, len(self.param_groups), parts
            kind = _describe(x), _describe(y), model
            if (trial := self._trials.get(kind)) is None:
                if len(self._trials) == MOST_TRIALS:
                    self._trials.pop(next(iter(self._trials))).close()
                trial = self._trials[kind] = self._begin(stack, x, y)
            state = self.state[parameters[0]]
            if not math.isfinite(loss := trial.evaluate(x, y, state["seed"] + state["step"])):
                raise ValueError(
                    "the loss or x has NaN or infinity, so no step was taken. Check the batch, or "
                    "lower sigma or lr"
                )
            trial.update(float(self.param_groups[0]["lr"]), state["step"] + 1)
            state["step"] += 1
        return loss
