"""Training steps: against autograd, and each kernel's paths against the float64 reference."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.helpers import DTYPES, distance, normal
from warpfit.ops.dispatch import forcing
from warpfit.ops.layers import Program, config, reference
from warpfit.ops.layers.noise import with_noise
from warpfit.ops.layers.passes import Noise, OptimiserSettings
from warpfit.ops.layers.sparse import FilledRows
from warpfit.ops.sparse_rows import SparseRows
from warpfit.solvers.networks import steps
from warpfit.solvers.networks.epochs import EpochRunner
from warpfit.solvers.networks.layer import Layer
from warpfit.solvers.networks.steps import Optimiser, Targets

SUM, ADAM = OptimiserSettings("sum"), OptimiserSettings("adam", 0.9, 0.999, 1e-3)
RULES = [SUM, ADAM, OptimiserSettings("sgd", 0.9), OptimiserSettings("nesterov", 0.9)]
LIMIT = {torch.float32: 2e-5, torch.float64: 1e-12}
UNITS = {"identity": lambda z: z, "logistic": torch.sigmoid, "tanh": torch.tanh, "relu": torch.relu}


def stack(widths, activations, like):
    generator = np.random.RandomState(0)
    pairs = zip(pairwise(widths), activations, strict=True)
    return [Layer.random(*pair, activation, generator, like) for pair, activation in pairs]


def targets_for(output, count, width, like):
    rng = np.random.default_rng(1)
    labels = output == "softmax"
    values = rng.integers(width, size=(count, 1)) if labels else rng.random((count, width))
    return Targets(torch.from_numpy(values).to(like), labels)


def epochs_of(phases, optimiser, count, batch, precision="highest", weights=None):
    shuffle = np.random.RandomState(2).permutation
    program = Program(phases, precision)
    return EpochRunner(program, optimiser, np.arange(count), batch, shuffle, 3, weights)


def key_of_first_step():
    return int(np.random.default_rng([3, 0]).integers(2**32))


def output_loss(output, scores, targets):
    functional = torch.nn.functional
    if output == "softmax":
        return functional.cross_entropy(scores, targets[:, 0].long(), reduction="none")
    if output == "logistic":
        return functional.binary_cross_entropy_with_logits(scores, targets, reduction="none").sum(1)
    if output == "exp":
        return (scores.exp() - targets * scores + targets * targets.log() - targets).sum(1)
    return (scores - targets).square().sum(1) / 2


@pytest.mark.parametrize("count", [1, 37])
@pytest.mark.parametrize(
    ("widths", "activations"),
    [
        ((13, 20, 9, 5), ("relu", "tanh", "softmax")),
        ((7, 33, 70), ("logistic", "softmax")),
        ((4, 3, 8, 16, 1), ("identity", "logistic", "relu", "logistic")),
        ((130, 6), ("identity",)),
        ((1, 1, 3), ("tanh", "exp")),
    ],
)
def test_fused_gradients_equal_autograd(device, widths, activations, count):
    x, weights = normal(count, widths[0], device=device), np.arange(1.0, count + 1)
    layers, optimiser = stack(widths, activations, x), Optimiser(SUM, 1.0, alpha=0.3)
    targets = targets_for(activations[-1], count, widths[-1], x)
    phases = steps.backpropagation(layers, x, targets, count, optimiser, dropout=0.25)
    epochs = epochs_of(phases, optimiser, count, count, weights=weights)
    found = epochs.run(last=True)

    matrices = [layer.matrix[:-1].clone().requires_grad_() for layer in layers]
    units = x[epochs.rows]
    for i, matrix in enumerate(matrices):
        scores = units @ matrix[:, :-1].T + matrix[:, -1]
        if i < len(layers) - 1:
            mask = with_noise(
                torch.ones_like(scores), Noise("drop", 1 + i, 0.25), key_of_first_step()
            )
            units = UNITS[activations[i]](scores) * mask / 0.75
    losses = output_loss(activations[-1], scores, targets.values[epochs.rows])
    penalty = 0.15 * sum(matrix[:, :-1].square().sum() for matrix in matrices)
    loss = (losses @ torch.from_numpy(weights[epochs.rows]).to(x) + penalty) / weights.sum()
    assert found == pytest.approx(loss.item(), rel=1e-12)
    for i, expected in enumerate(torch.autograd.grad(loss, matrices)):
        assert distance(optimiser.moments[i][0], expected) < 1e-12


@pytest.mark.parametrize("output", ["identity", "logistic"])
@pytest.mark.parametrize("noise", [Noise("drop", 0, 0.3), Noise("gaussian", 0, 0.5)])
def test_the_tied_gradient_equals_autograd(device, output, noise):
    x, optimiser = normal(19, 23, device=device).sigmoid(), Optimiser(SUM, 1.0)
    (layer,) = stack((23, 10), ["tanh"], x)
    layer.input_bias.copy_(normal(23))
    epochs = epochs_of(
        steps.tied_denoising(layer, x, output, 19, optimiser, noise), optimiser, 19, 19
    )
    found = epochs.run(last=True)

    matrix, clean = layer.matrix.clone().requires_grad_(), x[epochs.rows]
    code = (
        with_noise(clean, noise, key_of_first_step()) @ matrix[:-1, :-1].T + matrix[:-1, -1]
    ).tanh()
    loss = output_loss(output, code @ matrix[:-1, :-1] + matrix[-1, :-1], clean).mean()
    assert found == pytest.approx(loss.item(), rel=1e-12)
    assert distance(optimiser.moments[0][0], torch.autograd.grad(loss, matrix)[0]) < 1e-12


@pytest.mark.parametrize("gaussian", [False, True])
def test_contrastive_divergence_follows_its_equations(device, gaussian):
    x, optimiser = normal(21, 14, device=device).sigmoid(), Optimiser(SUM, 1.0)
    (layer,) = stack((14, 9), ["logistic"], x)
    layer.input_bias.copy_(normal(14))
    phases = steps.contrastive_divergence(layer, x, gaussian, 21, optimiser, 2, None)
    epochs = epochs_of(phases, optimiser, 21, 21)
    epochs.run(last=True)

    first = hidden = layer(data := x[epochs.rows])
    for stream in (0, 2):
        drawn = with_noise(hidden, Noise("bernoulli", stream), key_of_first_step())
        visible = drawn @ layer.weights + layer.input_bias
        hidden = layer(visible := visible if gaussian else visible.sigmoid())
    descent = -optimiser.moments[0][0]
    assert distance(descent[:-1, :-1], (first.T @ data - hidden.T @ visible) / 21) < 1e-12
    assert distance(descent[:-1, -1], (first - hidden).mean(0)) < 1e-12
    assert distance(descent[-1, :-1], (data - visible).mean(0)) < 1e-12


def test_noise_has_its_distribution_and_independent_streams():
    ones = torch.ones(300, 400)
    first, second, other_key = (
        with_noise(ones, Noise("drop", stream, 0.3), key)
        for stream, key in [(0, 5), (1, 5), (0, 9)]
    )
    assert first.mean() == pytest.approx(0.7, abs=0.005)
    for a, b in [
        (first, second),
        (first, other_key),
        (first, first.roll(1)),
        (first, first.roll(1, 0)),
    ]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.01
    draws = with_noise(ones, Noise("gaussian", 0, 2.0), 5)
    assert (draws.mean(), draws.std()) == pytest.approx((1, 2), abs=0.02)
    assert with_noise(0.2 * ones, Noise("bernoulli"), 5).mean() == pytest.approx(0.2, abs=0.005)


def network(widths, activations, batch, rule=ADAM, **options):
    def build(x, optimiser):
        layers = stack(widths, activations, x)
        layers[0] = layers[0].arranged(by_inputs=isinstance(x, SparseRows))
        layers[0].input_bias.fill_(3)  # as pre-training may leave it, beside the weights
        targets = targets_for(activations[-1], len(x), widths[-1], layers[0].matrix)
        return layers, steps.backpropagation(layers, x, targets, batch, optimiser, **options)

    return build, widths[0], batch, rule


def tied(widths, batch):
    def build(x, optimiser):
        layers, noise = stack(widths, ["logistic"], x), Noise("drop", 0, 0.3)
        return layers, steps.tied_denoising(layers[0], x, "logistic", batch, optimiser, noise)

    return build, widths[0], batch, ADAM


def boltzmann(widths, batch, gaussian, persistent, gibbs_steps=1, rule=RULES[2]):
    def build(x, optimiser):
        layers = stack(widths, ["logistic"], x)
        chains = steps.new_chains(batch, layers[0]) if persistent else None
        setting = gaussian, batch, optimiser, gibbs_steps, chains
        return layers, steps.contrastive_divergence(layers[0], x, *setting)

    return build, widths[0], batch, rule


def trained(case, dtype, device, *, precision="highest", at_once=None, rearranged=None, form=None):
    """The losses and the change in each layer after two epochs whose last batch is short."""
    build, width, batch, rule = case
    count = 2 * batch + batch // 2 + 1
    x = normal(count, width).sigmoid().float().to(device, dtype)
    optimiser = Optimiser(rule, 0.01, alpha=0.1)
    layers, phases = build(x if form is None else form(x), optimiser)
    phases = phases if rearranged is None else [rearranged(phase) for phase in phases]
    epochs = epochs_of(phases, optimiser, count, batch, precision, np.linspace(0.5, 2, count))
    epochs.program.steps_at_once = at_once or epochs.program.steps_at_once
    losses = [epochs.run(last=last) for last in (False, True)]
    return [np.array(losses), *(layer.matrix for layer in layers), *optimiser.moments.values()]


def assert_as_the_reference(case, dtype, device, limit=None, **options):
    form = options.get("form")
    with forcing("reference"):
        expected = trained(case, torch.float64, "cpu", form=form and (lambda x: form(x).to_dense()))
    for found, right in zip(trained(case, dtype, device, **options), expected, strict=True):
        assert distance(found, right) <= (limit or LIMIT[dtype])


DEEP = network((70, 131, 37, 10), ("tanh", "logistic", "softmax"), 45, dropout=0.2)
STEPS = {
    "deep": DEEP,
    "no hidden layer": network((9, 3), ("identity",), 5),
    "free autoencoder": network(
        (33, 8, 33), ("tanh", "logistic"), 7, corruption=Noise("drop", 0, 0.3)
    ),
    "tied": tied((50, 21), 18),
    "CD-1": boltzmann((40, 19), 17, False, False),
    "persistent CD-3": boltzmann((12, 35), 9, False, True, 3),
    "Gaussian, persistent": boltzmann((15, 6), 4, True, True),
    "adaptive": boltzmann((15, 6), 1, True, False, rule=OptimiserSettings("adaptive", 0.7)),
    "more passes than are cached": boltzmann((5, 4), 3, False, False, 40),
}


@pytest.mark.parametrize("name", STEPS)
def test_the_passes_of_a_phase_do_not_depend_on_one_another(name):
    with forcing("reference"):
        assert_as_the_reference(STEPS[name], torch.float64, "cpu", rearranged=lambda p: p[::-1])


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("at_once", [None, 2])
def test_steps_in_one_call_or_several(device, name, at_once):
    assert_as_the_reference(STEPS[name], torch.float64, device, at_once=at_once)


@pytest.mark.parametrize("rule", RULES[1:], ids=lambda rule: rule.kind)
@pytest.mark.parametrize("batch", [1, 6])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.also_emulated
def test_each_rule(device, rule, batch, dtype):
    assert_as_the_reference(network((20, 30, 4), ("tanh", "softmax"), batch, rule), dtype, device)


def thinned(x):
    """With a full column, an empty one, a long row, and a row that has only that column's entry."""
    kept = x > 0.8
    kept[0], kept[1], kept[:, 1], kept[:, -1] = True, False, True, False
    return SparseRows.from_dense(x * kept)


def centred(x):
    return FilledRows(thinned(x), torch.linspace(0, 0.5, x.shape[1]).to(x))


SPARSE = {
    "deep": DEEP,
    "one sample": network((300, 8, 3), ("tanh", "softmax"), 1),
    "one output": network((90, 1), ("logistic",), 70, RULES[3]),
    "softmax": network((150, 5), ("softmax",), 9, RULES[2]),
    "wide softmax": network((40, 70), ("softmax",), 6, SUM),
}


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.parametrize(("dtype", "at_once"), [(torch.float32, None), (torch.float64, 2)])
def test_sparse_rows_train_as_dense_ones(device, name, dtype, at_once):
    assert_as_the_reference(SPARSE[name], dtype, device, at_once=at_once, form=thinned)


def test_the_reference_takes_sparse_rows(device):
    with forcing("reference"):
        assert_as_the_reference(DEEP, torch.float64, device, form=thinned)


@pytest.mark.parametrize(
    "case", [STEPS["free autoencoder"], tied((600, 5), 18), STEPS["CD-1"], STEPS["adaptive"]]
)
def test_batches_are_loaded_from_sparse_rows(device, case):
    assert_as_the_reference(case, torch.float64, device, form=centred)


@pytest.mark.parametrize("form", [None, thinned])
def test_a_cpu_moves_the_weights_in_pieces(form, monkeypatch):
    monkeypatch.setattr("warpfit.ops.layers.cpu.steps._CELLS_A_PIECE", 1000)
    monkeypatch.setattr("warpfit.ops.layers.cpu.steps.threads_for", lambda work: 2)
    assert_as_the_reference(DEEP, torch.float64, "cpu", form=form)


@pytest.fixture
def fresh_plans():
    config._phase.cache_clear()
    yield
    config._phase.cache_clear()


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize("tiling", range(len(config.TILINGS)))
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_tiling(tiling, dtype, monkeypatch):
    chosen = config.TILINGS[tiling]
    monkeypatch.setattr(config, "_tile_cycles", lambda job, tiling, size: 1e6 ** (tiling != chosen))
    long = network((1100, 129, 17), ("tanh", "softmax"), 3)
    for case in (DEEP, long, tied((130, 64), 129), network((3, 2, 1), ("tanh", "exp"), 600)):
        assert_as_the_reference(case, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.usefixtures("fresh_plans")
@pytest.mark.parametrize("parts", [1, config.WARPS])
@pytest.mark.parametrize("size", [-1, 1], ids=["largest", "smallest"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_sparse_tiling(parts, size, dtype, monkeypatch):
    def cycles(job, tiling, itemsize):
        return 1e9 if tiling.parts != parts else 1e4 * tiling.rows ** (2.0 * size)

    monkeypatch.setattr(config, "_sparse_tile_cycles", cycles)
    for case in (*SPARSE.values(), network((3000, 100, 4), ("tanh", "softmax"), 200)):
        assert_as_the_reference(case, dtype, "cuda", form=thinned)


@pytest.mark.gpu
@pytest.mark.parametrize("outputs", [16, 17, 32, 33, 1000])
def test_softmax_within_a_tile_and_beyond(outputs):
    case = network((12, 9, outputs), ("tanh", "softmax"), 20)
    assert_as_the_reference(case, torch.float32, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "case",
    [
        network((784, 512, 256, 10), ("tanh", "logistic", "softmax"), 1, dropout=0.2),
        network((300, 7, 900, 3, 600), ("tanh", "identity", "tanh", "softmax"), 1),
        network((3, 5000, 1), ("logistic", "exp"), 1),
        network((2000, 5), ("identity",), 1),
        network((99, 130, 99), ("tanh", "logistic"), 1, corruption=Noise("gaussian", 0, 0.3)),
    ],
)
def test_single_samples_across_many_blocks(case, dtype):
    assert_as_the_reference(case, dtype, "cuda")
    assert_as_the_reference(case, dtype, "cuda", at_once=1)


@pytest.mark.gpu
def test_single_samples_of_a_network_too_large_for_shared_memory():
    assert_as_the_reference(network((2000, 1500, 3), ("tanh", "softmax"), 1), torch.float32, "cuda")


@pytest.mark.gpu
def test_a_long_float32_sum_is_as_accurate_as_float32():
    case = network((8000, 300), ("identity",), 300, SUM)
    assert_as_the_reference(case, torch.float32, "cuda", limit=1e-6)
    assert_as_the_reference(case, torch.float32, "cuda", limit=2e-3, precision="fast")


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "form"), [(1, None), (128, None), (128, thinned)])
def test_kernels_repeat_to_the_last_bit(batch, form):
    case = network((784, 512, 256, 10), ("relu", "relu", "softmax"), batch, dropout=0.2)
    for first, second in zip(
        *(trained(case, torch.float32, "cuda", form=form) for _ in range(2)), strict=True
    ):
        assert (first == second).all()


def test_the_adaptive_step_grows_with_agreement_and_shrinks_without():
    weights, moments = torch.zeros(1, 2).double(), torch.zeros(3, 1, 2).double()
    for gradient in ([1.0, 1.0], [2.0, -2.0]):
        reference._move(
            weights,
            moments,
            weights.new_tensor([gradient]),
            OptimiserSettings("adaptive", 0.7),
            0.5,
        )
    assert moments[2, 0].tolist() == pytest.approx([0.48, 0.32])
    assert weights[0].tolist() == pytest.approx([-0.4 - 0.48 * 2.7, -0.4 + 0.32 * 1.3])
