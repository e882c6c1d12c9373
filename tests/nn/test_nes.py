import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import parameters_to_vector

from tests.helpers import distance, normal
from warpfit.nn import NES, TuckerConv2d, TuckerLinear
from warpfit.nn.nes.node_perturbation import NodePerturbation
from warpfit.nn.nes.weight_perturbation import ModuleWeightPerturbation, StackWeightPerturbation


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def each(output, y):
    return cross_entropy(output, y, reduction="none")


class Wrapped(nn.Module):
    """The same function, but no stack."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def stack(device="cpu", dtype=torch.float64):
    torch.manual_seed(1)
    first, second = TuckerLinear((3, 4), (2, 5), (2, 3, 2, 3)), nn.Linear(10, 6, bias=False)
    top = nn.Sequential(nn.Tanh(), TuckerLinear(6, 3, (None, 2)), nn.LogSoftmax(1))
    return nn.Sequential(nn.Flatten(), first, nn.ReLU(), second, top).to(device, dtype)


def batch(device="cpu", dtype=torch.float64, count=16):
    x = normal(count, 3, 4, dtype=dtype, device=device)
    return x, x[:, 0, :3].argmax(1)


def weights(module):
    return parameters_to_vector(module.parameters()).detach().clone()


def estimate(module, loss, x, y, **options):
    NES(module, loss, **{"lr": 0, "sigma": 1e-3, "random_state": 0} | options).step(x, y)
    return torch.cat([p.grad.flatten() for p in module.parameters() if p.requires_grad])


def true_gradient(module, loss, x, y):
    parameters = [p for p in module.parameters() if p.requires_grad]
    gradients = torch.autograd.grad(loss(module(x), y).mean(), parameters)
    return torch.cat([gradient.flatten() for gradient in gradients])


def kinds(optimiser):
    return {type(plan._estimator) for plan in optimiser._plans.values()}


@pytest.mark.parametrize("noise", ["weights", "outputs"])
def test_the_estimate_nears_the_gradient_as_the_population_grows(noise, device):
    module, data = stack(device), batch(device)
    exact = true_gradient(module, each, *data)
    errors = [
        distance(estimate(module, each, *data, noise=noise, population=n), exact)
        for n in (200, 20_000)
    ]
    assert errors[1] < min(errors[0] / 7, 0.15)  # 100 times the members: about a tenth


def test_a_stacks_fast_path_equals_the_general_one(device):
    module, data = stack(device), batch(device)
    general = estimate(Wrapped(module), cross_entropy, *data, sigma=0.1)
    assert distance(estimate(module, cross_entropy, *data, sigma=0.1), general) < 1e-9


@pytest.mark.parametrize(("loss", "wrap"), [(each, False), (cross_entropy, False), (each, True)])
def test_the_memory_budget_does_not_change_the_result(loss, wrap, device):
    def trained(**options):
        module = Wrapped(stack(device)) if wrap else stack(device)
        optimiser = NES(module, loss, population=30, random_state=0, **options)
        losses = [optimiser.step(*batch(device, count=n)) for n in (16, 16, 5, 16, 5, 5, 16)]
        return weights(module), losses, len(next(iter(optimiser._plans.values()))._chunks)

    whole, cut = trained(), trained(max_memory="120kB" if wrap else "50kB")
    assert whole[2] == 1 < cut[2]
    assert distance(cut[0], whole[0]) < 1e-8
    assert cut[1] == pytest.approx(whole[1])


@pytest.mark.gpu
@pytest.mark.parametrize(("loss", "wrap"), [(each, False), (cross_entropy, False), (each, True)])
def test_the_peak_stays_within_the_budget(loss, wrap):
    layers = TuckerLinear((8, 8), (16, 16), 8), nn.ReLU(), nn.Linear(256, 100)
    module = (Wrapped(nn.Sequential(*layers)) if wrap else nn.Sequential(*layers)).cuda()
    x, y = torch.rand(64, 64, device="cuda"), torch.arange(64, device="cuda")
    (optimiser := NES(module, loss, population=2000, max_memory="32MB")).step(x, y)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    optimiser.step(x, y)
    assert torch.cuda.max_memory_allocated() - before < 32e6


def test_a_step_is_adams_on_the_estimate(device):
    module, twin, data = stack(device), stack(device), batch(device)
    ours, theirs = NES(module, each, lr=0.01), torch.optim.Adam(twin.parameters(), 0.01, eps=1e-12)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (ours, theirs)]
    start = weights(module)
    for _ in range(5):
        ours.step(*data)
        for own, other in zip(module.parameters(), twin.parameters(), strict=True):
            other.grad = own.grad.clone()
        theirs.step()
        for schedule in schedules:
            schedule.step()
    assert distance(weights(module) - start, weights(twin) - start) < 0.01


def test_natural_steps_follow_their_equations(device):
    seen, module = [], nn.Linear(1, 3, bias=False, device=device, dtype=torch.float64)

    def loss(output, y):
        seen.append(output[0].cpu().numpy())  # the member's weights, since x is 1
        return np.sum(seen[-1] ** 4)

    optimiser = NES(module, loss, population=10, sigma=0.2, lr=3, solver="natural", sigma_lr=0.5)
    centre, sigma = weights(module).cpu().numpy(), np.full(3, 0.2)
    for _ in range(4):
        mean = optimiser.step(module.weight.new_ones(1, 1))
        z, losses = (np.array(seen[-10:]) - centre) / sigma, np.sum(np.array(seen[-10:]) ** 4, 1)
        centre = centre - 3 * sigma**2 * (losses @ z) / (10 * sigma)
        sigma = sigma * np.exp(-0.25 * ((losses - losses.mean()) / losses.std()) @ (z**2 - 1) / 10)
        assert mean == pytest.approx(losses.mean())
        assert distance(weights(module), centre) < 1e-9


def error_rate(output, y):
    return (output.argmax(1) != y).float().mean()


@pytest.mark.parametrize(
    ("loss", "options", "kind"),
    [
        (each, {}, NodePerturbation),
        (lambda output, y: output.argmax(1) != y, {"sigma": 0.3}, NodePerturbation),
        (error_rate, {"sigma": 0.1}, StackWeightPerturbation),
        (lambda output, y: error_rate(output, y).item(), {"sigma": 0.1}, StackWeightPerturbation),
        (each, {"solver": "natural", "sigma": 0.1, "lr": 30}, StackWeightPerturbation),
        (lambda output, y: each(output - output.mean(0), y), {}, StackWeightPerturbation),
    ],
)
def test_it_learns_with_any_loss(loss, options, kind, device):
    layers = nn.Flatten(), TuckerLinear((3, 4), (4, 4), 3), nn.ReLU(), nn.Linear(16, 3)
    module, (x, y) = nn.Sequential(*layers).to(device), batch(device, torch.float32, 64)
    optimiser = NES(module, loss, **{"population": 60, "lr": 0.03} | options)
    assert error_rate(module(x), y) > 0.5
    for _ in range(80):
        optimiser.step(x, y)
        if error_rate(module(x), y) < 0.2:
            break
    assert (kinds(optimiser), error_rate(module(x), y) < 0.2) == ({kind}, True)


@pytest.mark.parametrize(
    ("loss", "kind"),
    [
        (lambda output, y: output[:, 0].logcumsumexp(0) - output[:, 0], StackWeightPerturbation),
        (lambda output, y: output / output.abs().max(), StackWeightPerturbation),
        (lambda output, y: 1e-9 * (output - output.mean(0)).square(), StackWeightPerturbation),
        (nn.BCELoss(reduction="none"), NodePerturbation),  # which refuses outputs beyond 0 to 1
    ],
)
def test_only_a_loss_that_keeps_samples_apart_gets_noise_on_outputs(loss, kind, device):
    module = nn.Sequential(nn.Linear(4, 3), nn.Sigmoid()).to(device)
    nn.init.zeros_(module[0].weight)
    (optimiser := NES(module, loss)).step(x := torch.rand(9, 4, device=device), x[:, :3])
    assert kinds(optimiser) == {kind}


@pytest.mark.parametrize("finish", [torch.clone, torch.Tensor.item])
def test_a_penalty_on_the_parameters_has_its_gradient(finish, device):
    module, data = nn.Sequential(nn.Flatten(), nn.Linear(3, 3)).to(device).double(), batch(device)
    data = data[0][..., :1], data[1]
    held = list(module.parameters())

    def loss(output, y):
        return cross_entropy(output, y) + held[0].square().sum() + 3 * module[1].bias.sum()

    found = estimate(module, lambda *a: finish(loss(*a)), *data, population=400)
    assert distance(found, true_gradient(module, loss, *data)) < 0.35


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(4, 3), 0

    def forward(self, parts):
        output = self.layer(parts.pop("x").mul_(2)).sum(1)
        self.calls, self.size = self.calls + 1, output.square().mean()
        return output


@pytest.mark.parametrize("finish", [torch.clone, torch.Tensor.item])
def test_the_loss_sees_what_its_member_stored_and_no_member_leaves_a_trace(finish, device):
    module, (x, y) = Remembers().to(device, torch.float64), batch(device)
    twin, given = copy.deepcopy(module), {"x": x.clone()}
    exact = true_gradient(twin, lambda *_: twin.size, {"x": x.clone()}, y)
    found = estimate(module, lambda *_: finish(module.size), given, y, population=600)
    assert distance(found, exact) < 0.35
    assert (module.calls, given["x"].equal(x)) == (1, True)
    torch.testing.assert_close(copy.deepcopy(module).size, twin.size)
    torch.save(module, io.BytesIO())


@pytest.mark.parametrize("wrap", [Wrapped, nn.Sequential])
def test_a_change_of_the_trained_parameters_is_refused(wrap):
    module = wrap(inner := stack())
    inner[3].requires_grad_(False)
    (optimiser := NES(module, each)).step(*batch())
    inner[3].requires_grad_(True)
    with pytest.raises(ValueError, match="have changed"):
        optimiser.step(*batch())


def test_a_closure_and_an_empty_batch_are_named():
    with pytest.raises(TypeError, match="no closure"):
        NES(stack(), each).step(lambda: 0)
    with pytest.raises(ValueError, match="the batch is empty"):
        NES(stack(), each).step(*batch(count=0))


class Recurrent(nn.Module):
    """vmap refuses it. Its output is no tensor."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(1, 3, bias=False, batch_first=True)

    def forward(self, x):
        states = self.cell(x[..., :1])[0]
        return {"last": states[:, -1] if states.sum() < 1e9 else None}


def convolutional():
    layers = TuckerConv2d(1, 3, 2, (2, 1)), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(18, 3)
    return nn.Sequential(nn.Unflatten(1, (1, 3)), *layers)


def tied_and_frozen():
    shared, frozen = nn.Linear(12, 12), nn.Linear(12, 3).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), shared, nn.SiLU(inplace=True), shared, nn.Sigmoid(), frozen)


@pytest.mark.parametrize(
    ("make", "loss", "population"),
    [
        (convolutional, each, 10_000),
        (Recurrent, lambda output, y: each(output["last"], y), 900),
        (tied_and_frozen, each, 1000),
        (tied_and_frozen, cross_entropy, 10_000),
    ],
)
@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_other_modules(make, loss, population, device):
    module, data = make().to(device, torch.float64), batch(device)
    exact = true_gradient(twin := copy.deepcopy(module), loss, *data)
    assert distance(estimate(module, loss, *data, population=population), exact) < 0.4
    for ours, theirs in zip(module.state_dict().values(), twin.state_dict().values(), strict=True):
        torch.testing.assert_close(ours, theirs)  # running statistics have seen one clean pass


@pytest.mark.parametrize(("loss", "wrap"), [(each, False), (cross_entropy, False), (each, True)])
def test_a_pair_shares_its_dropout(loss, wrap, device):
    layers = nn.Flatten(), nn.Dropout(), nn.Linear(12, 9), nn.Dropout(), nn.Linear(9, 3)
    module = (
        (Wrapped(nn.Sequential(*layers)) if wrap else nn.Sequential(*layers)).to(device).double()
    )
    optimiser, seen = NES(module, loss, sigma=1e-6, lr=0), []
    for _ in range(4):
        seen.append(optimiser.step(*batch(device)))
        assert max(p.grad.abs().max() for p in module.parameters()) < 5  # or else about 1 / sigma
    assert np.abs(np.diff(seen)).min() > 1e-5
    module.eval()
    x, y = batch(device)
    assert optimiser.step(x, y) == pytest.approx(cross_entropy(module(x), y).item())


@pytest.mark.parametrize("solver", ["adam", "natural"])
def test_training_resumes_exactly(solver, device):
    module, data = stack(device), batch(device)
    optimiser = NES(module, each, population=10, solver=solver)
    for _ in range(3):
        optimiser.step(*data)
    loaded = NES(stack(device), each, population=10, solver=solver)
    loaded.step(*data)
    loaded._module.load_state_dict(module.state_dict())
    loaded.load_state_dict(copy.deepcopy(optimiser.state_dict()))
    others = loaded, copy.deepcopy(optimiser)
    for each_optimiser in (optimiser, *others) * 3:
        each_optimiser.step(*data)
    assert all(weights(other._module).equal(weights(module)) for other in others)


def test_it_pickles_and_follows_a_module_to_another_type(device):
    optimiser = pickle.loads(pickle.dumps(NES(nn.Linear(2, 1), mse_loss, lr=0.1)))
    x = normal(8, 2, device=device)
    optimiser._module.to(x)
    with torch.inference_mode():
        first = optimiser.step(x, x[:, :1])
    assert min(optimiser.step(x, x[:, :1]) for _ in range(30)) < first / 10


@pytest.mark.parametrize("loss", [each, cross_entropy, lambda out, y: out.argmax(1) != y])
def test_a_bad_batch_moves_nothing(loss, device):
    module, (x, y) = stack(device), batch(device)
    optimiser = NES(module, loss)
    for _ in range(3):
        before = weights(module)
        with pytest.raises(ValueError, match="NaN or infinity, so no step was taken"):
            optimiser.step(x.where(x < 1, torch.nan), y)
        assert weights(module).equal(before)
        optimiser.step(x, y)
    assert weights(module).isfinite().all()


@pytest.mark.parametrize(
    ("module", "loss", "options", "error", "message"),
    [
        (stack, each, {"population": 7}, ValueError, "must be even"),
        (stack, each, {"sigma": 0}, ValueError, "sigma must be above 0"),
        (stack, each, {"solver": "sgd"}, ValueError, "solver must be 'adam' or 'natural'"),
        (stack, each, {"solver": "natural", "noise": "outputs"}, ValueError, "on the weights"),
        (stack, each, {"max_memory": 100}, MemoryError, "max_memory is 100"),
        (stack, cross_entropy, {"noise": "outputs"}, ValueError, "reduction='none'"),
        (lambda: Wrapped(stack()), each, {"noise": "outputs"}, ValueError, "needs a Sequential"),
        (stack, each, {"noise": "outputs", "population": 4}, ValueError, "at least 6"),
        (stack, "mse", {}, TypeError, "loss_fn must be a function"),
        (stack, lambda *_: None, {}, TypeError, "returned None"),
        (stack, lambda *_: 1 / 0, {"noise": "weights"}, ZeroDivisionError, "division"),
        (nn.ReLU, each, {}, ValueError, "no parameters"),
        (lambda: stack().half(), each, {}, TypeError, "all float32 or all float64"),
    ],
)
def test_bad_input_is_named(module, loss, options, error, message):
    with pytest.raises(error, match=message):
        NES(module(), loss, **options).step(*batch())


def test_a_module_with_hooks_takes_the_general_path():
    (module := stack())[3].register_forward_hook(lambda *a: -a[-1])
    (optimiser := NES(module, each)).step(*batch())
    assert kinds(optimiser) == {ModuleWeightPerturbation}
