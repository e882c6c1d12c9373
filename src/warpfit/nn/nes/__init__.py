"""`NES`: train a module by forward passes alone."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from warpfit.data.inputs import checks
from warpfit.nn.nes.batching import Loss, LossFunction
from warpfit.nn.nes.node_perturbation import NodePerturbation
from warpfit.nn.nes.stack import Stack, as_stack
from warpfit.nn.nes.step_plan import MAX_CACHED_PLANS, GradientEstimator, StepPlan
from warpfit.nn.nes.tracing import tensors_in
from warpfit.nn.nes.updates import AdamUpdate, NaturalGradientUpdate
from warpfit.nn.nes.weight_perturbation import ModuleWeightPerturbation, StackWeightPerturbation
from warpfit.ops.perturb.noise import Noise
from warpfit.runtime.device import KERNEL_DTYPES
from warpfit.runtime.memory import parse_budget, working_on

_SETTINGS = "_module", "_loss", "_pairs", "_sigma", "_natural", "_sigma_lr", "_noise", "_budget"


def _shapes_and_dtypes(value: Any) -> tuple[Any, ...]:
    return tuple((x.shape, x.dtype) for x in tensors_in(value))


def _identities(module: nn.Module) -> tuple[Any, ...]:
    return tuple((id(x), x.requires_grad) for x in (*module.parameters(), *module.buffers()))


class NES(torch.optim.Optimizer):
    """Natural evolution strategies: train a module on any loss, with no backward pass.

    A step evaluates a population of noisy copies of the module, in antithetic pairs (the noise and
    its negative), and estimates the gradient from their losses. It is a `torch.optim.Optimizer`, so
    schedulers and `state_dict` work, but its `step` takes a batch.

    **If the loss has a useful gradient, use back-propagation.** That is exact, and costs about
    three passes where NES costs hundreds. NES is for what autograd cannot do: a loss such as
    accuracy, a simulator or other code outside PyTorch, or hard thresholds inside the network. Its
    error grows with the network, and on a CPU it is slow.

    Parameters
    ----------
    module : torch.nn.Module
        The network. Its parameters with `requires_grad` are trained. They must be all float32 or
        all float64, on one device.
    loss_fn : callable
        Called as `loss_fn(module(x), y)`. It returns a number, or a value for each sample, as with
        `reduction="none"`. Prefer the second, which allows noise on outputs. A loss that
        `torch.func.vmap` refuses, such as one in NumPy, is called for each member in turn.
    population : int, default=256
        The evaluations of the loss in a step. It must be even. Four times as many halve the error
        of the estimate.
    sigma : float, default=0.02
        The standard deviation of the noise. A loss that moves in steps needs enough to change it.
    lr : float, default=None
        The learning rate. None is 0.003 for `"adam"`, and `0.1 / sigma**2` for `"natural"`. Lower
        it if the loss jumps and stays high.
    solver : {"adam", "natural"}, default="adam"
        `"adam"` applies Adam to the estimate g. `"natural"` steps by `lr * sigma**2 * g`, and
        adapts a sigma for each weight.
    sigma_lr : float, default=0.1
        The rate at which `"natural"` adapts the sigmas.
    noise : {"auto", "weights", "outputs"}, default="auto"
        Where the noise goes. `"weights"` (weight perturbation) works with any module. `"outputs"`
        (node perturbation) adds it to each layer's output, anew for each sample, and has far less
        variance. It needs a stack (see Notes), `solver="adam"`, a loss with a value for each
        sample, and a pair for each trained layer. `"auto"` takes outputs where it can.
    max_memory : int or str, default=None
        Bytes, or a size such as `"4GB"`, for the members that are evaluated together. None is 4 GiB
        on a GPU and 128 MiB on a CPU. It does not change the result. For a stack, it allows for a
        loss that needs a few times the size of the output.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, default=None
        Seeds the noise. None takes the seed from PyTorch's generator.

    Attributes
    ----------
    param_groups : list of dict
        One group, with `"params"` and `"lr"`. No other may be added.
    state : dict
        Under the first parameter: the `"step"` count, the `"seed"`, each weight's `"sigma"`, and
        Adam's `"moments"`.

    Notes
    -----
    A *stack* is a `torch.nn.Sequential` of `Linear` and `TuckerLinear` layers, `Flatten`, `Dropout`
    and PyTorch's usual activations, with no hooks, applied to a batch of rows. If all of its
    parameters are trained, noise on its weights is drawn within the GPU's kernels and never stored.
    Any other module runs under `torch.func.vmap`, or member by member if it refuses that.

    - The module gets one argument. For several, pass a tuple or dict to a wrapper that unpacks it.
    - A loss may read the module's parameters, as a penalty does, or what its `forward` stored. The
      module is then not run as a stack. Such a read must happen in the first step.
    - Every cell of a trained parameter moves, an `Embedding`'s padding row too.
    - The population shares one dropout mask, from PyTorch's generator. Batch normalisation's
      running statistics come from one pass with no noise.
    - Autocast is off within a step.
    - The first step of a stack on a GPU compiles kernels for its sizes, in a few seconds. CUDA
      graphs are kept for the last four shapes of batch.

    See Also
    --------
    TuckerLinear : A layer with fewer weights to estimate.

    References
    ----------
    Wierstra, D., Schaul, T., Glasmachers, T., Sun, Y., Peters, J. and Schmidhuber, J. (2014).
    Natural evolution strategies. Journal of Machine Learning Research 15, 949-980.

    Liu, X.-Y., Zhang, Z., Wang, Z., Lu, H., Wang, X. and Walid, A. (2022). High-performance tensor
    learning primitives using GPU tensor cores. IEEE Transactions on Computers.

    Examples
    --------
    Train on the mistakes themselves, which have no gradient.

    >>> import torch
    >>> import warpfit as wf
    >>> _ = torch.manual_seed(0)
    >>> x = torch.randn(100, 2)
    >>> y = (x[:, 0] > x[:, 1]).long()
    >>> x[:, 0] += y - 0.5  # leave a gap between the classes
    >>> network = torch.nn.Linear(2, 2)
    >>> def is_wrong(output, y):
    ...     return output.argmax(1) != y
    >>> optimiser = wf.nn.NES(network, is_wrong, population=16, sigma=0.5, lr=0.05)
    >>> for _ in range(60):
    ...     loss = optimiser.step(x, y)
    >>> int(is_wrong(network(x), y).sum())
    0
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
        self._plans: dict[Any, StepPlan] = {}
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
        for plan in getattr(self, "_plans", {}).values():
            plan.close()
        self._plans = {}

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

    def _unmet_need_of_output_noise(self, stack: Stack | None, x: Any, y: Any) -> str:
        if stack is None:
            return (
                "a Sequential of Linear or TuckerLinear layers and plain activations, with no "
                "hooks, a tensor x that suits its first layer, and a loss that reads no parameters"
            )
        if self._pairs < len(stack.trained()):
            return f"a population of at least {2 * len(stack.trained())}, a pair for each layer"
        if not self._loss.is_separable(*stack.random_outputs(x), y):
            return (
                "a loss_fn that gives each sample a value of its own, as with reduction='none', "
                "and a tensor y with a row for each"
            )
        return ""

    def _estimator(self, stack: Stack | None, x: Any, y: Any) -> GradientEstimator:
        parameters = self._parameters()
        if set(parameters) != {p for p in self._module.parameters() if p.requires_grad}:
            raise ValueError("the module's trainable parameters have changed. Make a new NES")
        if stack and self._loss.reads(parameters, self._module(x.clone()), y):
            stack = None
        if self._noise != "weights" and not self._natural:
            need = self._unmet_need_of_output_noise(stack, x, y)
            if stack and not need:
                return NodePerturbation(stack, parameters, self._loss, len(x), self._pairs)
            if self._noise == "outputs":
                raise ValueError(f"noise='outputs' needs {need}")
        if stack and all(p.requires_grad for p in self._module.parameters()):
            return StackWeightPerturbation(stack, parameters, self._loss, len(x))
        return ModuleWeightPerturbation(self._module, parameters, self._loss, x, y)

    def _make_plan(self, stack: Stack | None, x: Any, y: Any) -> StepPlan:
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
        scale = sigma[0] if isinstance(estimator, NodePerturbation) else sigma
        noise = Noise(key, scale, range(self._pairs))
        common = parameters, first.new_zeros(size), first.new_zeros(())
        update = (
            NaturalGradientUpdate(*common, noise, self._sigma_lr)
            if self._natural
            else AdamUpdate(*common, state["moments"])
        )
        return StepPlan(estimator, noise, update, x, self._budget)

    def step(self, x: Any, y: Any = None) -> float:  # type: ignore[override]
        """Estimate the gradient on one batch, and move the weights.

        The `grad` of each parameter is left as the estimate. There is no need for `zero_grad`.

        Parameters
        ----------
        x : torch.Tensor or any object
            The module's one argument. It is not changed.
        y : torch.Tensor or any object, default=None
            The second argument of `loss_fn`. Noise on outputs needs None, or a tensor with a row
            for each sample.

        Returns
        -------
        float
            The mean loss of the population, before the weights moved.

        Raises
        ------
        ValueError
            If a loss is NaN or infinite, the batch is empty, the module's trainable parameters have
            changed, or `noise="outputs"` cannot be used. Nothing has moved then.
        MemoryError
            If one pair of members does not fit in `max_memory` or on the device.
        """
        if callable(x):
            raise TypeError("NES takes a batch, as in step(x, y), and no closure")
        if isinstance(x, Tensor) and not x.numel():
            raise ValueError(f"the batch is empty: x has the shape {tuple(x.shape)}")
        parameters = self.param_groups[0]["params"]
        with torch.inference_mode(False), torch.no_grad(), working_on(parameters[0].device):
            stack = as_stack(self._module, x)
            addresses = tuple((p.data_ptr(), p.requires_grad) for p in parameters)
            structure = stack.signature() if stack else _identities(self._module)
            model = addresses, len(self.param_groups), structure
            key = _shapes_and_dtypes(x), _shapes_and_dtypes(y), model
            if (plan := self._plans.get(key)) is None:
                if len(self._plans) == MAX_CACHED_PLANS:
                    self._plans.pop(next(iter(self._plans))).close()
                plan = self._plans[key] = self._make_plan(stack, x, y)
            state = self.state[parameters[0]]
            if not math.isfinite(loss := plan.evaluate(x, y, state["seed"] + state["step"])):
                raise ValueError(
                    "the loss or x has NaN or infinity, so no step was taken. Check the batch, or "
                    "lower sigma or lr"
                )
            plan.update(float(self.param_groups[0]["lr"]), state["step"] + 1)
            state["step"] += 1
        return loss
