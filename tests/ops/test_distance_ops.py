"""The kernels of k-means, SVM and SOM against float64 NumPy."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from tests.helpers import DTYPES, INTERPRETED, distance, normal, wide
from warpfit.data.operands.frame import Frame
from warpfit.ops import smo
from warpfit.ops.clusters import ClusterSums, squared_errors
from warpfit.ops.dispatch import spec_for
from warpfit.ops.distances import (
    among,
    closer,
    combine,
    config,
    nearest,
    pairwise,
    prepare,
    reference,
)
from warpfit.ops.distances.points import SQUARED, Function, Points
from warpfit.ops.online_map import online_map
from warpfit.ops.online_map import reference as map_reference
from warpfit.ops.smo import reference as smo_reference
from warpfit.ops.smo.duals import Duals, SetMatrices
from warpfit.ops.sparse_dots import sparse_dots
from warpfit.ops.sparse_rows import SparseRows

LIMIT = {torch.float32: 1e-6, torch.float64: 1e-13}
# Rows, columns and features, on both sides of each tile's edge and each plan's switch.
SHAPES = [(1, 1, 20), (16, 300, 5), (17, 65, 17), (129, 33, 64), (70, 130, 65), (33, 40, 203)]
FORMULAS = {
    "rbf": lambda squares, dots, gamma: np.exp(-gamma * squares),
    "ukf": lambda squares, dots, gamma: (1 + gamma * squares) ** -3,
    "poly": lambda squares, dots, gamma: (gamma * dots + 0.5) ** 3,
    "sigmoid": lambda squares, dots, gamma: np.tanh(gamma * dots + 0.5),
}
each_type = pytest.mark.parametrize("dtype", DTYPES)


def points(count, features, dtype, device, seed=0, precision="highest"):
    x = normal(count, features, dtype=dtype, device=device, seed=seed)
    return Frame(torch.zeros_like(x[0]), 1.0).points(x, precision)


def function_for(kind, y):
    gamma = torch.linspace(0.5, 1, len(y)).to(y.norms) / y.values.shape[1]
    return Function(kind, gamma, y.norms.new_tensor([0.5, 3]))


def squares(x, y):
    return cdist(wide(x.values), wide(y.values), "sqeuclidean")


def expected(x, y, function):
    dots = wide(x.values) @ wide(y.values).T
    return FORMULAS[function.kind](squares(x, y), dots, wide(function.gamma))


def assert_nearest(labels, table, limit):
    found = np.take_along_axis(table, labels.numpy(force=True)[:, None], 1)[:, 0]
    assert (found <= table.min(1) + limit * table[np.isfinite(table)].max()).all()


@each_type
@pytest.mark.parametrize(("rows", "columns", "features"), SHAPES)
def test_distances_and_nearest(rows, columns, features, dtype, device):
    x, y = points(rows, features, dtype, device), points(columns, features, dtype, device, 1)
    table, labels = squares(x, y), nearest(x, y)
    assert distance(pairwise(x, y), table) < LIMIT[dtype]
    assert_nearest(labels, table, LIMIT[dtype])
    least = table.min(1)
    if columns > 1:
        table[range(rows), labels.tolist()] = np.inf
        for search in (nearest, reference.nearest):
            assert_nearest(search(x, y, labels), table, LIMIT[dtype])
    if not INTERPRETED:
        assert distance(squared_errors(x.values, y.values, labels), least) < LIMIT[dtype]


@pytest.mark.gpu
@each_type
@pytest.mark.parametrize("features", [20, 64, 784])
def test_enough_rows_for_the_widest_tiles(features, dtype):
    x, y = points(17_001, features, dtype, "cuda"), points(300, features, dtype, "cuda", 1)
    function, weights = function_for("rbf", y), normal(300, 3, dtype=dtype, device="cuda")
    table = torch.cdist(x.values.double(), y.values.double()).square().numpy(force=True)
    assert_nearest(nearest(x, y), table, LIMIT[dtype])
    assert distance(pairwise(x, y), table) < LIMIT[dtype] / 4
    sums = np.exp(-wide(function.gamma) * table) @ wide(weights)
    assert distance(combine(x, y, function, weights), sums) < 4 * LIMIT[dtype]


@each_type
def test_equal_points_are_at_zero_and_the_first_is_nearest(dtype, device):
    x = points(70, 100, dtype, device)
    twice = prepare(x.values.round().repeat(2, 1), "highest")
    assert (pairwise(x, x, function_for("rbf", x)).diagonal() == 1).all()
    assert (pairwise(x, x) >= 0).all()
    assert nearest(twice[70:], twice).tolist() == [*range(70)]


@each_type
@pytest.mark.parametrize(
    ("rows", "columns", "features"), [(200, 1, 20), (150, 150, 40), (70, 9, 130)]
)
def test_a_screened_search_is_as_exact_as_a_whole_one(
    rows, columns, features, dtype, device, monkeypatch
):
    x, y = (points(n, features, dtype, device, n).values for n in (rows, columns + 1))
    y = y[:columns] * torch.logspace(-1, 0, columns).to(y)[:, None]
    # Twins that float16 cannot tell apart, or that are equal; and rows far smaller and larger.
    y[1::3] = y[: columns - 1 : 3] * (1 + 3e-4 * x[0])
    y[-1], x[1], x[2], x[3] = y[0], x[1] * 1e-12, x[2] * 1e12, y[0]
    x, y = prepare(x, "highest"), prepare(y, "highest")
    whole = nearest(x, y)
    monkeypatch.setattr(config, "_LEAST_TO_SCREEN", 0)
    assert nearest(x, y).tolist() == whole.tolist()


@pytest.mark.gpu
@each_type
@pytest.mark.parametrize("features", [20, 64, 784])
def test_a_large_screened_search_among_near_ties(features, dtype, monkeypatch):
    x, y = (points(n, features, dtype, "cuda", n).values for n in (300_001, 1000))
    for offset in (0, 30):  # the second makes every row doubtful
        samples, centres = prepare(x + offset, "highest"), prepare(y / 4 + offset, "highest")
        found = nearest(samples, centres)
        with monkeypatch.context() as patch:
            patch.setattr(config, "_LEAST_TO_SCREEN", math.inf)
            assert found.equal(nearest(samples, centres))


@pytest.mark.parametrize("features", [20, 200])
def test_a_screen_leaves_few_rows_in_doubt(features, device):
    x, y = (
        points(n, features, torch.float32, device, n)
        for n in (20_000 // (1 + 99 * INTERPRETED), 99)
    )
    if (spec := spec_for("distances", x.norms)) is None:
        pytest.skip("only the kernels have a screen")
    from warpfit.ops.distances.gpu import _screen

    assert _screen(x, y, x.norms.new_empty(len(x), dtype=torch.int32), spec)[1].item() < len(x) / 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "columns", "features"), [(1, 1, 5), (1001, 9, 8), (70_001, 67, 13), (999, 512, 16)]
)
def test_the_search_among_shallow_parts(rows, columns, features):
    x, y = (points(n, features, torch.float32, "cuda", n + 1) for n in (rows + 1, columns))
    y = prepare(y.values[torch.arange(columns) % (columns // 2 + 1)], "highest")  # with twins
    assert_nearest(labels := nearest(x, y), squares(x, y), 1e-6)
    assert labels.max() <= columns // 2


@pytest.mark.also_emulated
@each_type
@pytest.mark.parametrize(("rows", "columns", "features"), [(2, 1, 2), (1100, 131, 2), (300, 7, 12)])
@pytest.mark.skipif(INTERPRETED, reason="it has no Triton kernel")
def test_the_search_among_short_rows(rows, columns, features, dtype, device):
    width = features + -features % (16 // dtype.itemsize)
    x, y = (normal(n, width, dtype=dtype, device=device, seed=n) for n in (rows, columns))
    x, y = (Points(v, v.square().sum(1), "highest") for v in (x, y.repeat(2, 1)))
    labels = nearest(x, y)
    assert_nearest(labels, squares(x, y), LIMIT[dtype])
    assert labels.max() < columns  # the first of two equal ones
    assert distance(squared_errors(x.values, y.values, labels), squares(x, y).min(1)) < LIMIT[dtype]


@each_type
@pytest.mark.parametrize(("features", "count"), [(3, 2), (70, 9), (130, 19)])
def test_closer_has_the_bits_of_the_whole_distances(features, count, dtype, device):
    x, rows = points(300, features, dtype, device), torch.arange(count, device=device) * 7
    table = pairwise(x, x, rows=rows)
    closest = table.amin(0) * torch.linspace(0.99, 1.001, 300).to(table)
    assert distance(closer(x, rows, closest), table.clamp(max=closest)) < LIMIT[dtype] / 10


def sparse_points(count, device, seed=0):
    cells = normal(count, 300, device=device, seed=seed).sub_(1.5).relu_()
    cells[0], cells[-1] = 0, 0.1  # an empty row and a full one
    return prepare(SparseRows.from_dense(cells), "highest"), prepare(cells, "highest")


@pytest.mark.skipif(INTERPRETED, reason="it has no Triton kernel")
def test_sparse_points_on_either_side(device):
    (x, dense_x), (y, dense_y) = sparse_points(140, device), sparse_points(33, device, 1)
    function, weights = function_for("rbf", y), normal(33, 2, device=device)
    table, values = squares(dense_x, dense_y), expected(dense_x, dense_y, function)
    for left, right in [(x, y), (x, dense_y), (dense_x, y)]:
        assert distance(pairwise(left, right), table) < 1e-13
        assert distance(combine(left, right, function, weights), values @ wide(weights)) < 1e-13
        assert_nearest(labels := nearest(left, right), table, 1e-13)
    assert distance(squared_errors(x.values, dense_y.values, labels), table.min(1)) < 1e-13


@pytest.mark.also_emulated
@pytest.mark.skipif(INTERPRETED, reason="it has no Triton kernel")
def test_sparse_dots_over_several_windows(device):
    x, y = (normal(n, 300, device=device, seed=n).sub_(1.5).relu_() for n in (3, 2100))
    x[0], x[1], y[:, 7] = 0, 0.1, 2
    found = sparse_dots(SparseRows.from_dense(x), SparseRows.from_dense(y.T))
    assert distance(found, wide(x) @ wide(y).T) < 1e-15


def test_rows_of_any_size_keep_their_precision(device):
    sizes = torch.logspace(-12, 12, 25, device=device)[:, None]
    values = normal(25, 40, dtype=torch.float32, device=device) * sizes
    x = prepare(values, "highest")
    product = Function("poly", torch.ones_like(x.norms), x.norms.new_tensor([0, 1]))
    unit = wide(values) / wide(sizes)
    assert distance(wide(pairwise(x, x, product)) / wide(sizes * sizes.T), unit @ unit.T) < 1e-6


@pytest.mark.parametrize(("precision", "limit"), [("high", 1e-5), ("fast", 1e-3)])
def test_coarser_precisions(precision, limit, device):
    x, y = (points(40, 150, torch.float32, device, seed, precision) for seed in (0, 1))
    assert distance(pairwise(x, y), squares(x, y)) < limit
    assert_nearest(nearest(x, y), squares(x, y), limit)


@each_type
@pytest.mark.parametrize("kind", FORMULAS)
@pytest.mark.parametrize(("features", "outputs"), [(7, 1), (70, 35)])
def test_kernel_functions(kind, features, outputs, dtype, device):
    x, y = points(67, features, dtype, device), points(75, features, dtype, device, 1)
    function, weights = function_for(kind, y), normal(75, outputs, dtype=dtype, device=device)
    table = expected(x, y, function)
    assert distance(pairwise(x, y, function), table) < LIMIT[dtype]
    assert distance(combine(x, y, function, weights), table @ wide(weights)) < 2 * LIMIT[dtype]
    part = combine(x, y[3:9], function[3:9], weights[3:9])
    assert distance(part, table[:, 3:9] @ wide(weights[3:9])) < 2 * LIMIT[dtype]


@each_type
@pytest.mark.parametrize("count", [5, 70])
def test_chosen_rows_and_sets(count, dtype, device):
    x, rng = points(90, 70, dtype, device), np.random.default_rng(0)
    function, (rows, slots) = function_for("rbf", x), (rng.permutation(90)[:count] for _ in "ab")
    table, out = expected(x, x, function), x.norms.new_zeros(90, 90)
    pairwise(
        x, x, function, torch.tensor(rows, device=device), (out, torch.tensor(slots, device=device))
    )
    wanted = np.zeros((90, 90))
    wanted[slots] = table[rows]
    assert distance(out, wanted) < LIMIT[dtype]
    sets = rng.integers(0, 90, (3, count))
    found = among(x, function, torch.tensor(sets, device=device))
    assert distance(found, table[sets[..., None], sets[:, None]]) < LIMIT[dtype]


@pytest.mark.gpu
def test_a_matrix_of_over_2_to_the_31_cells():
    x = points(50_000, 4, torch.float32, "cuda")
    assert distance(pairwise(x, x, SQUARED)[-5:], squares(x[-5:], x)) < 1e-6


def assert_cluster_sums(x, count, weighted, form):
    """After any moves they are the sums of a fresh start, to the bit."""
    rng = np.random.default_rng(0)
    weights = x.new_tensor(rng.random(len(x))) if weighted else None
    rows = Points(form(x), x.square().sum(1), "highest")
    moved, fresh = (ClusterSums(rows, weights, count) for _ in range(2))
    labels = rng.integers(0, count, len(x))
    for share in (1, 0.5, 0.01):
        labels = np.where(rng.random(len(x)) < share, rng.integers(0, count, len(x)), labels)
        moved.assign(placed := torch.tensor(labels, device=x.device).int())
    fresh.assign(placed)
    sums = np.zeros((count, x.shape[1] + 1))
    np.add.at(
        sums, labels, (wide(weights)[:, None] if weighted else 1) * np.c_[wide(x), np.ones(len(x))]
    )
    assert moved.sums().equal(fresh.sums())
    assert moved.labels.equal(placed)
    for found, wanted in zip(wide(moved.sums()).T, sums.T, strict=True):
        assert abs(found - wanted).max() <= 1e-12 * abs(wanted).max()


@pytest.mark.also_emulated
@each_type
@pytest.mark.parametrize(("features", "weighted"), [(2, False), (70, True)])
@pytest.mark.parametrize("form", [torch.clone, SparseRows.from_dense], ids=["dense", "sparse"])
@pytest.mark.skipif(INTERPRETED, reason="it has no Triton kernel")
def test_cluster_sums_keep_columns_of_any_size(features, weighted, form, dtype, device):
    x = normal(90, features, dtype=dtype, device=device).clamp_(0, 1)
    assert_cluster_sums(x * torch.logspace(0, -25, features).to(x), 4, weighted, form)


@each_type
@pytest.mark.parametrize(("rows", "count"), [(1, 1), (70_000, 5), (300, 40_000)])
@pytest.mark.skipif(INTERPRETED, reason="it has no Triton kernel")
def test_cluster_sums_of_many_rows_or_clusters(rows, count, dtype, device):
    assert_cluster_sums(
        normal(rows, 20, dtype=dtype, device=device).sigmoid_(), count, False, torch.clone
    )


def duals_for(problems, length, device):
    labels = normal(problems, length, device=device).sign()
    labels[:, :2] = labels.new_tensor([1, -1])
    bounds = normal(problems, length, device=device, seed=1).abs()
    bounds[:, 5::7] = 0
    members = torch.arange(length, device=device).roll(3).repeat(problems, 1)
    low, high, steps = -bounds * (labels < 0), bounds * (labels > 0), members.new_zeros(problems)
    return Duals(members, torch.zeros_like(low), labels, low, high, steps)


@each_type
@pytest.mark.parametrize("size", [2, 31, 65, 300, 1024])
def test_a_working_set_shrinks_its_gap_tenfold_within_its_bounds(size, dtype, device):
    duals, x = duals_for(3, size + 9, device), points(size, 6, dtype, device)
    sets = torch.arange(size, device=device).flip(0).repeat(3, 1)
    kernel = torch.tensor(np.exp(-squares(x, x) / 6), device=device, dtype=dtype).repeat(3, 1, 1)
    duals.gradient.add_(1e9)  # only differences matter
    for gap in (0.2, 0.02, 0.002):
        before = duals.beta.clone()
        changes = smo.solve_sets(duals, sets, SetMatrices(kernel.flatten(0, 1)), 1e-9, 10**9)
        assert torch.allclose(duals.beta, before.scatter_add(1, sets, changes), 0, 1e-15)
        duals.gradient.scatter_add_(1, sets, -(kernel.double() @ changes[..., None])[..., 0])
        beta, gradient, low, high = (wide(part[:, :size]) for part in duals[1:5])
        assert ((low <= beta) & (beta <= high)).all()
        assert abs(beta.sum(1)).max() < 1e-11
        top = np.where(beta < high, gradient, -np.inf).max(1)
        assert (top - np.where(beta > low, gradient, np.inf).min(1) < 1.01 * gap).all()


@pytest.mark.also_emulated
def test_a_whole_problem_reaches_its_tolerance_in_one_call(device):
    duals, x = duals_for(2, 40, device), points(40, 9, torch.float64, device)
    kernel = torch.tensor(np.exp(-squares(x, x) / 2), device=device).repeat(2, 1)
    smo.solve_sets(
        duals, torch.arange(40, device=device).repeat(2, 1), SetMatrices(kernel), 1e-9, 10**6
    )
    beta, gradient, low, high = map(wide, duals[1:5])
    top = np.where(beta < high, gradient, -np.inf).max(1)
    assert (top - np.where(beta > low, gradient, np.inf).min(1) < 1.01e-9).all()


@pytest.mark.also_emulated
def test_working_sets_reach_the_optimum_or_their_step_limit(device):
    duals, x = duals_for(1, 20, device), points(20, 3, torch.float64, device)
    sets, kernel = torch.arange(20, device=device)[None], np.exp(-squares(x, x))
    labels, matrix = wide(duals.gradient[0]).copy(), torch.tensor(kernel, device=device)[None]
    rows, columns = sets.roll(3), sets.flip(1)  # as they might lie in a cache
    cells = matrix.new_zeros(20, 23).index_put_((rows.T, columns), matrix[0])
    for most in (3, 3, *[10**6] * 5):
        smo.solve_sets(duals, sets, SetMatrices(cells, rows, columns), 1e-10, most)
        assert most > 3 or duals.steps.item() == 3
    assert distance(duals.gradient[0], labels - kernel @ wide(duals.beta[0])) < 1e-12
    best = minimize(
        lambda beta: beta @ kernel @ beta / 2 - labels @ beta,
        np.zeros(20),
        bounds=np.c_[wide(duals.low[0]), wide(duals.high[0])],
        constraints={"type": "eq", "fun": np.sum},
        tol=1e-14,
    )
    assert distance(duals.beta[0], best.x) < 1e-5


@each_type
@pytest.mark.parametrize("update", [smo.update_gradients, smo_reference.update_gradients])
def test_gradients_take_the_rows_that_have_slots(update, dtype, device):
    duals, rows = duals_for(2, 300, device), normal(9, 310, dtype=dtype, device=device)
    slots, changes = np.random.default_rng(0).integers(-1, 9, (2, 37)), normal(2, 37, device=device)
    whole = np.einsum("pk,pkn->pn", wide(changes) * (slots >= 0), wide(rows)[slots])
    wanted = wide(duals.gradient) - np.take_along_axis(whole, duals.members.numpy(force=True), 1)
    update(duals, rows, torch.tensor(slots, device=device), changes)
    assert distance(duals.gradient, wanted) < 1e-14


@each_type
@pytest.mark.parametrize(("count", "features"), [(1, 1), (9, 33), (2500, 4)])
def test_the_online_rule(count, features, dtype, device):
    units, places, x = normal(count, features), normal(count, 2), normal(40, features, seed=1)
    schedule = normal(40, 2, seed=2).sigmoid()
    found, *rest = (part.to(device, dtype, copy=True) for part in (units, places, x, schedule))
    online_map(found, *rest)
    map_reference.online_map(units, places, x, schedule)
    assert distance(found, units) < 3 * LIMIT[dtype]
