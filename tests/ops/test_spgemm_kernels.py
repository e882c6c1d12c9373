"""Rows made to reach each accumulator at its limits. The CPU and the reference take them too."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import warpfit as wf
from benchmarks.spgemm_ablations import EDITS, without
from tests.helpers import H100, RTX_3060
from tests.sparse import (
    assert_is_product,
    assert_is_selected,
    on,
    product_with_rows,
    random_csr,
    with_integers,
    with_values,
)
from warpfit.ops.csr import Csr
from warpfit.ops.dispatch import forcing
from warpfit.ops.spgemm import config
from warpfit.runtime import device as devices

WIDTH = 1 << 22
TYPES = [
    (np.float64, torch.int32),
    (np.float32, torch.int32),
    (np.complex64, torch.int64),
    (np.complex128, torch.int32),
    (np.float64, torch.int64),
]


def spread(outputs, span, rng):
    """Sorted columns that reach exactly over `span`, from an odd place."""
    inner = 1 + rng.choice(span - 2, outputs - 2, replace=False)
    return 37 + np.sort([0, *inner, span - 1])


def edges(plan, rng):
    """Rows at each limit of each bin, and just past it."""
    for b in plan.bins:
        for over in (0, 1):
            if b.accumulator.startswith(("Merge", "Copy")):
                products = min(b.products, 5000)
                for entries, total in [(b.entries + over, products), (b.entries, products + over)]:
                    outputs = total if entries == 1 else total * 2 // 3
                    yield entries, total, spread(outputs, 3 * total, rng)
            elif b.span != config.ANY:
                for entries in (6, b.products // 2):
                    yield entries, b.products + over, spread(b.products * 2 // 3, WIDTH - 37, rng)
            elif b.outputs != config.ANY:
                columns = spread(b.outputs + over, WIDTH - 37, rng)
                yield 9, len(columns), columns
                yield 2 * b.team + 1, 3 * len(columns), columns
                yield min(b.entries, 2000) + over, 3 * len(columns), columns[over:]
                yield b.products // len(columns) + 2, b.products + over, columns[over:]
            elif b.bitmap_bytes != config.ANY:
                outputs = b.bitmap_bytes // 40
                words = (b.bitmap_bytes - plan.output_bytes * outputs) // plan.word_bytes // 4 * 4
                if plan.output_bytes:
                    outputs = (b.bitmap_bytes - plan.word_bytes * words) // plan.output_bytes
                yield 11, 2 * outputs, spread(outputs, 32 * words + over, rng)
                yield b.team + 1, 4 * outputs, spread(outputs + over, 32 * words, rng)


def first_bin(plan, entries, products, columns):
    span = columns[-1] - columns[0] + 1
    outputs = len(columns) if plan.output_bytes else min(products, span)
    size = plan.word_bytes * -(-span // 128) * 4 + plan.output_bytes * len(columns)
    needs = (entries, products, outputs, span, size)
    return [np.all(np.less_equal(needs, b.limits)) for b in plan.bins].index(True)


def at_every_edge(dtype, index, spec, selecting=False):
    plans = [
        config.symbolic(index.itemsize, spec),
        config.numeric(np.dtype(dtype).itemsize, index.itemsize, spec, selecting),
    ]
    recipes = [recipe for plan in plans for recipe in edges(plan, np.random.default_rng(0))]
    return plans, recipes


def test_the_edge_rows_reach_every_bin():
    plans, recipes = at_every_edge(np.float64, torch.int32, H100)
    for plan in plans:
        assert {first_bin(plan, *recipe) for recipe in recipes} == {*range(len(plan.bins))}


def check_product_and_plan(a, b, device, index=torch.int32):
    x, y = on(device, a, index), on(device, b, index)
    c = wf.spgemm(x, y)
    assert (c.values().dtype, c.col_indices().dtype) == (x.dtype, index)
    assert_is_product(c, a, b)
    a, b = with_values(a, 7, a.dtype), with_values(b, 8, b.dtype)
    assert_is_product(wf.SpGEMMPlan(x, y)(on(device, a, index), on(device, b, index)), a, b)


@pytest.mark.parametrize(("dtype", "index"), TYPES)
def test_edges_of_the_bins(dtype, index, device):
    _, recipes = at_every_edge(dtype, index, devices.spec_of(torch.device(device)) or H100)
    check_product_and_plan(*product_with_rows(recipes, dtype=dtype), device, index)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_edges_of_the_bins_of_a_small_gpu(dtype, monkeypatch):
    spec = devices.spec_of(torch.device("cuda"))
    small = replace(spec, shared_memory=RTX_3060.shared_memory)
    monkeypatch.setattr("warpfit.runtime.device.spec_of", lambda device: small)
    _, recipes = at_every_edge(dtype, torch.int32, small)
    check_product_and_plan(*product_with_rows(recipes, dtype=dtype), "cuda")


def one_row_in_each_bin(dtype, index, device, selecting=False):
    """Few enough products for racecheck."""
    plans, recipes = at_every_edge(
        dtype, index, devices.spec_of(torch.device(device)) or H100, selecting
    )
    recipes.sort(key=lambda recipe: -recipe[1])
    least = {(step, first_bin(plan, *r)): r for step, plan in enumerate(plans) for r in recipes}
    two_rounds = (1100, 30_000, np.append(np.arange(25_000), WIDTH - 1))
    return product_with_rows([*least.values(), two_rounds], dtype=dtype)


@pytest.mark.parametrize(("dtype", "index"), TYPES[::2])
@pytest.mark.also_emulated
def test_one_row_in_each_bin(dtype, index, device):
    check_product_and_plan(*one_row_in_each_bin(dtype, index, device), device, index)


CUTS = [
    (300, {"top_k": 10}),
    (1, {"top_k": 10}),
    (300, {"top_k": 80}),
    (40, {"top_k": 1500}),
    (300, {"threshold": 40_000}),
    (2, {"top_k": 70, "threshold": 3}),
]


@pytest.mark.parametrize(("most", "cut"), CUTS, ids=str)
@pytest.mark.also_emulated
def test_selecting_from_one_row_in_each_bin(most, cut, device):
    pair = one_row_in_each_bin(np.float64, torch.int32, device, selecting=True)
    a, b = (with_integers(x, 0, most=most) for x in pair)
    assert_is_selected(wf.spgemm(on(device, a), on(device, b), **cut), a, b, **cut)


@pytest.mark.parametrize(("dtype", "index"), [(np.float32, torch.int32), (np.int64, torch.int64)])
def test_selecting_at_the_edges_of_the_bins(dtype, index, device):
    _, recipes = at_every_edge(dtype, index, devices.spec_of(torch.device(device)) or H100, True)
    pair = product_with_rows(recipes)
    for most, cut in CUTS:
        a, b = (with_integers(x, 0, dtype, most) for x in pair)
        c = wf.spgemm(on(device, a, index), on(device, b, index), dtype=dtype, **cut)
        assert_is_selected(c, a, b, **cut)


@pytest.mark.parametrize("top_k", [1, 7, 32, 33, 90, 200])
@pytest.mark.also_emulated
def test_selecting_from_rows_that_rise_fall_or_span_all_magnitudes(top_k, device):
    steps, powers = np.arange(900.0), np.ldexp(1.0, np.arange(-450, 450) * 2)
    clumped = np.where(steps % 32 == 5, 1000 + steps, -steps)  # the best are all in one lane
    b = sp.csr_array([steps + 1, -steps - 1, powers, -powers, clumped - 0.5, np.ones(900)])
    a = sp.csr_array(np.vstack([np.eye(6), np.eye(6)[[0, 1, 4]] + np.eye(6)[5]]))
    assert_is_selected(wf.spgemm(a, b, top_k=top_k, device=device), a, b, top_k=top_k)


def colliding(count):
    """The columns that Fibonacci hashing sends to the last slots, so that probes wrap around."""
    hashes = np.arange(WIDTH, dtype=np.uint32) * np.uint32(2654435769)
    return np.sort(np.argpartition(~hashes, count)[:count])


@pytest.mark.also_emulated
def test_colliding_columns(device):
    patterns = [colliding(count) for count in (16, 64, 128, 1000)]
    patterns += [np.arange(100) * stride for stride in (1, 32, 256, 1024, 32768)]
    recipes = [(entries, 5 * len(p), p) for p in patterns for entries in (10, 70)]
    check_product_and_plan(*product_with_rows(recipes), device)


def test_rows_of_many_windows_and_rounds(device):
    rng = np.random.default_rng(0)
    clumps = np.concatenate([np.arange(40_000), WIDTH - 1 - np.arange(30_000)[::-1]])
    recipes = [
        (1500, 150_000, clumps),
        (3, 100_000, spread(90_000, WIDTH - 37, rng)),
        (1, config.MANY_PRODUCTS + 1, np.arange(config.MANY_PRODUCTS + 1)),
        (100_000, 300_000, np.arange(3)),
    ]
    check_product_and_plan(*product_with_rows(recipes), device)


def random_pair(seed):
    rng = np.random.default_rng(seed)
    m, k, n = np.exp(rng.uniform(0, [7, 7, 12])).astype(int).tolist()
    sizes = (np.array([m, k]) * np.exp(rng.uniform(-1, 4, 2))).astype(int) + 1
    skew = rng.choice([1, 2, 5])
    return [random_csr(s, z, seed, skew=skew) for s, z in zip([(m, k), (k, n)], sizes, strict=True)]


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.also_emulated
def test_random_matrices(seed, device):
    check_product_and_plan(*random_pair(seed), device)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.also_emulated
def test_selecting_from_random_matrices(seed, device):
    a, b = (with_integers(x, seed, most=3) for x in random_pair(seed))
    mask = random_csr((a.shape[0], b.shape[1]), 30 * a.shape[0], seed, skew=5)
    cut = {"top_k": [None, 1, 4][seed % 3], "threshold": [None, -1][seed // 3 % 2]}
    for options in (cut, cut | {"mask": mask}):
        assert_is_selected(wf.spgemm(a, b, **options, device=device), a, b, **options)


@pytest.mark.parametrize("budget", [None, "40MB", "30kB"])
@pytest.mark.parametrize("shape", [(3, 20), (2, 300_000)], ids=["narrow", "wide"])
@pytest.mark.also_emulated
def test_a_few_long_rows(shape, budget, device):
    rows, width = shape
    a, b = random_csr((rows, 9000), 9000 * rows), random_csr((9000, width), 200_000)
    if budget == "30kB" and not devices.spec_of(torch.device(device)):
        budget = "20MB"  # a CPU needs a dense row
    a, b = with_integers(a, 0), with_integers(b, 1)
    assert_is_product(wf.spgemm(a, b, device=device, max_memory=budget), a, b)
    if budget is None:
        assert_is_product(wf.SpGEMMPlan(a, b, device=device)(2 * a, b), 2 * a, b)
        cut = {"top_k": 5, "threshold": 0}
        assert_is_selected(wf.spgemm(a, b, **cut, device=device), a, b, **cut)


@pytest.mark.parametrize("each", [1, 2, 8])
def test_a_tall_gram_matrix_takes_dense_rows_however_short_its_own(each):
    def of_shape(*shape):
        return Csr(torch.zeros(0), torch.empty(each * 10**6, device="meta"), torch.zeros(0), shape)

    assert config.has_few_heavy_rows(of_shape(64, 10**6), of_shape(10**6, 64), None, H100)


@pytest.mark.also_emulated
def test_heavy_rows_among_light_ones(device):
    light, b = random_csr((200, 1100), 300), sp.csr_array(np.ones((1100, 1000)))
    a = sp.vstack([light[:70], np.ones((1, 1100)), light[70:], np.ones((1, 1100))], "csr")
    assert config.MANY_PRODUCTS < 1100 * 1000
    check_product_and_plan(with_values(a, 0), with_values(b, 1), device)


def with_twins(lengths, runs, width, seed=0):
    """Runs of rows with the same columns. Some rows differ from theirs in just one."""
    rng, rows = np.random.default_rng(seed), []
    for length, run in zip(lengths, runs, strict=True):
        columns = 2 * np.sort(rng.choice(width // 2, length, replace=False))
        odd = np.arange(length) == rng.integers(max(length, 1))
        rows += [columns + odd * (rng.random() < 0.1) for _ in range(run)]
    pointers = np.cumsum([0, *map(len, rows)])
    return sp.csr_array((np.ones(pointers[-1]), np.concatenate(rows), pointers), (len(rows), width))


@pytest.mark.parametrize(("dtype", "index"), [TYPES[0], TYPES[2]])
@pytest.mark.parametrize("width", [700, WIDTH])
@pytest.mark.also_emulated
def test_rows_of_b_with_the_same_columns(width, dtype, index, device):
    b = with_twins([81, 1, 0, 18, 5, 300, 33] * 12, [3, 2, 2, 6, 70, 5, 1] * 12, width)
    rng, inner = np.random.default_rng(0), b.shape[0]
    reach = rng.integers(inner, size=(2, 80, 1)) // np.array([1, 8])[:, None, None]
    near = (reach[0] <= np.arange(inner)) & (np.arange(inner) < reach.sum(0))
    a = sp.csr_array(np.vstack([near & (rng.random(near.shape) < 0.95), np.ones(inner)]))
    assert config.twin_words(a.shape[0], inner, b.nnz)
    check_product_and_plan(with_values(a, 1, dtype), with_values(b, 2, dtype), device, index)


@pytest.mark.also_emulated
def test_twins_in_rows_of_several_windows_and_rounds(device):
    b = with_integers(with_twins([4000] * 9, [3] * 9, WIDTH), 0)
    a = with_integers(sp.csr_array(np.triu(np.ones((2, 27)))), 1)
    a = sp.vstack([a, sp.csr_array((200, 27))], "csr")  # too many rows for dense ones
    assert_is_product(wf.spgemm(a, b, device=device), a, b)
    assert_is_selected(wf.spgemm(a, b, top_k=5, device=device), a, b, top_k=5)


@pytest.mark.also_emulated
def test_long_rows_that_are_neighbours(device):
    long, short = random_csr((12, 3000), 60_000), random_csr((1500, 3000), 2000)
    a = sp.vstack([short[:700], long, short[700:], sp.csr_array((600, 3000))], "csr")
    check_product_and_plan(a, random_csr((3000, 500), 4000), device)


@pytest.mark.parametrize("skipped", [1, 2, 3])
@pytest.mark.also_emulated
def test_columns_that_are_not_aligned(skipped, device):
    a, b = random_csr((200, 60), 2000), random_csr((60, 900), 3000 + skipped)
    x, y = on(device, a), on(device, b)
    columns = torch.cat([y.col_indices()[:skipped], y.col_indices()])[skipped:]
    moved = torch.sparse_csr_tensor(y.crow_indices(), columns, y.values(), y.shape)
    for right in (y, moved):
        assert_is_product(wf.spgemm(x, right), a, b)


def test_small_rows_of_a_large_b_with_one_that_is_not(device):
    b = random_csr((300_000, 100_000), 2_300_000)
    b = sp.vstack([b, random_csr((1, 100_000), 5000)], "csr")
    a = random_csr((3000, b.shape[0]), 27_000).tolil()
    a[1234, -1] = 1
    check_product_and_plan(a.tocsr(), b, device)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.also_emulated
def test_rows_are_measured_safely_while_they_are_checked(seed, device):
    rng = np.random.default_rng(seed)
    b = with_twins([30] * 200, [3] * 200, 900)
    a = sp.vstack([random_csr((20, 600), 11_000), random_csr((6000, 600), 9000)], "csr")
    name, array = "ab"[seed % 2], ["indptr", "indices"][seed // 2 % 2]
    broken = getattr({"a": a, "b": b}[name], array)
    places = rng.integers(len(broken), size=1 if seed < 4 else 300)
    broken[places] = rng.choice([-(2**31), -1, 10**6, 2**31 - 1], len(places))
    with pytest.raises(ValueError, match=f"^{name} is malformed"):
        wf.spgemm(a, b, device=device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", EDITS)
def test_the_benchmarks_ablations_give_the_product(name):
    a, b = random_csr((600, 900), 5000, skew=3), random_csr((900, 200_000), 20_000, skew=3)
    with without(name):
        assert_is_product(wf.spgemm(a, b, device="cuda"), a, b)


@pytest.mark.parametrize("budget", [None, 3_000_000])
@pytest.mark.parametrize("seed", range(4))
def test_the_reference(seed, budget, device):
    a, b = random_pair(seed) if seed else [random_csr((300, 300), 9000, dtype=np.complex64)] * 2
    x, y = (with_integers(each, 0, most=2) for each in (a, b))
    cut = {"mask": random_csr((a.shape[0], b.shape[1]), 9000, skew=3), "top_k": 3, "threshold": -1}
    with forcing("reference"):
        assert_is_product(wf.spgemm(a, b, device=device, max_memory=budget), a, b)
        assert_is_selected(wf.spgemm(x, y, **cut, device=device, max_memory=budget), x, y, **cut)
