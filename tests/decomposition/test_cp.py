"""What `wf.cp` finds, and what it reports."""

import warnings

import numpy as np
import pytest
import tensorly as tl
import torch
from sklearn.exceptions import ConvergenceWarning
from tensorly.decomposition import parafac

import warpfit as wf
from tests.helpers import distance, low_rank, true_error, wide

NOISY = low_rank(noise=0.05)
SPURIOUS = pytest.mark.filterwarnings("ignore:the CP model is degenerate")


@pytest.mark.parametrize(("dtype", "floor"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("seed", range(3))
def test_exact_rank_is_fitted_and_reported_rightly(dtype, floor, seed, device):
    x = low_rank((30, 30, 30), 4, seed=seed).astype(dtype)
    model = wf.cp(x, 4, device=device)
    assert model.converged
    assert model.rel_error < floor
    assert model.rel_error == pytest.approx(true_error(x, model), rel=0.2, abs=1e-15)


@pytest.mark.parametrize("order", range(2, 9))
def test_every_order(order, device):
    shape = np.random.default_rng(order).integers(3, 16 if order < 5 else 5, order)
    x = low_rank(shape, 2, noise=0.01, draw="standard_normal").astype(np.float32)
    model = wf.cp(x, 2, device=device)
    assert model.rel_error == pytest.approx(true_error(x, model), rel=1e-4)
    assert model.rel_error < 0.0102


def test_standard_form_works_in_tensorly(device):
    model = wf.cp(-NOISY, 3, device=device)
    weights, factors = model
    assert (np.diff(weights) <= 0).all()
    assert np.allclose([np.linalg.norm(f, axis=0) for f in factors], 1)
    assert all((f.max(0) > -f.min(0)).all() for f in factors[1:])
    assert distance(model.to_dense(), tl.cp_to_tensor(model)) < 1e-14
    other = wf.cp(-NOISY, 3, init="random", random_state=1, device=device)
    assert all(distance(a, b) < 0.02 for a, b in zip(other.factors, factors, strict=True))


def test_first_sweeps_are_tensorlys_als(device):
    rng = np.random.default_rng(0)
    start = [rng.random((size, 3)) for size in NOISY.shape]
    model = wf.cp(NOISY, 3, init=start, max_iter=2, tol=0, device=device)
    peer = parafac(NOISY, 3, init=(np.ones(3), start), n_iter_max=2, tol=0)
    assert distance(model.to_dense(), tl.cp_to_tensor(peer)) < 1e-6


def test_extrapolation_needs_fewer_sweeps_than_plain_als():
    model = wf.cp(NOISY, 3, device="cpu")
    plain = parafac(NOISY, 3, n_iter_max=2 * model.n_iter, tol=0)
    assert model.rel_error < true_error(NOISY, plain)


def test_svd_start_finds_components_of_equal_weight(device):
    for seed in range(3):
        x = low_rank((100, 110, 120), 16, noise=0.1, seed=seed, draw="standard_normal")
        assert wf.cp(x, 16, dtype="float32", device=device).rel_error < 0.1


@pytest.mark.parametrize("ridge", [0, 0.01])
@pytest.mark.parametrize(("x", "dtype"), [(NOISY, "float32"), (low_rank(), "float64")])
def test_history_is_the_error_after_each_sweep(x, dtype, ridge, device):
    def fit(sweeps):
        return wf.cp(x, 3, max_iter=sweeps, tol=0, ridge=ridge, dtype=dtype, device=device)

    model = fit(61)
    assert (len(model.history), model.n_iter, model.converged) == (61, 61, False)
    assert model.history[-1] == model.rel_error
    for sweeps in (1, 7, 30):
        assert model.history[sweeps - 1] == pytest.approx(true_error(x, fit(sweeps)), rel=1e-4)
    assert ridge or (np.diff(model.history) <= 0).all()


def test_max_iter_warns(device):
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        assert not wf.cp(NOISY, 3, max_iter=3, device=device).converged


def test_looser_tol_stops_sooner(device):
    sweeps = [wf.cp(NOISY, 3, tol=tol, device=device).n_iter for tol in (1e-2, 1e-6, 1e-12)]
    assert sweeps[0] < sweeps[1] < sweeps[2]


@pytest.mark.parametrize("max_memory", [None, "60kB"], ids=["side by side", "in waves"])
def test_restarts_give_the_best_of_the_single_fits(max_memory, device):
    options = {"init": "random", "max_iter": 8, "tol": 0, "device": device}
    rng = np.random.default_rng(5)
    singles = [wf.cp(NOISY, 3, random_state=rng, **options).rel_error for _ in range(7)]
    model = wf.cp(NOISY, 3, n_init=7, random_state=5, max_memory=max_memory, **options)
    assert model.rel_error == pytest.approx(min(singles), rel=1e-9)
    assert np.argmin(singles) > 0


def test_one_seed_gives_one_result(device):
    first, second = (wf.cp(NOISY, 3, n_init=3, random_state=0, device=device) for _ in range(2))
    assert all(map(np.array_equal, first.factors, second.factors))


@pytest.mark.gpu
@pytest.mark.parametrize("init", ["svd", "random"])
@pytest.mark.usefixtures("_no_rough_copy")
def test_devices_share_their_starts(init):
    x = low_rank((90, 70, 80), 3, noise=0.1)
    options = {"init": init, "random_state": 0, "max_iter": 20, "tol": 0}
    cpu, gpu = (wf.cp(x, 3, device=device, **options) for device in ("cpu", "cuda"))
    assert distance(gpu.history, cpu.history) < 1e-9


def test_given_start_is_used_and_left_alone(device):
    first = wf.cp(NOISY, 3, device=device)
    before = [factor.copy() for factor in first.factors]
    for init in (first, tuple(first), tl.cp_tensor.CPTensor(tuple(first)), first.factors):
        again = wf.cp(NOISY, 3, init=init, device=device)
        assert again.n_iter == 6 or init is first.factors
        assert again.rel_error == pytest.approx(first.rel_error, rel=1e-5)
    assert all(map(np.array_equal, first.factors, before))


@pytest.mark.parametrize("scale", [1e-15, 1e-9, 1e9])
def test_given_start_of_another_scale(scale, device):
    model = wf.cp(NOISY, 3, device=device)
    for fixed in ([], [1, 2]):
        x = (NOISY * scale).astype(np.float32)
        again = wf.cp(x, 3, init=model, fixed_modes=fixed, device=device)
        assert again.rel_error == pytest.approx(model.rel_error, rel=1e-4)


@pytest.mark.parametrize("shape", [(20, 21, 22), (60, 61, 62)])
@pytest.mark.parametrize(("mean", "dtype"), [(1e5, "float64"), (500, "float32")])
def test_large_mean_hides_no_component(mean, dtype, shape, device):
    for seed in range(4):
        signal = low_rank(shape, 3, noise=0.01, seed=seed, draw="standard_normal")
        model = wf.cp(signal + mean, 4, dtype=dtype, random_state=0, device=device)
        assert distance(model.to_dense() - mean, signal) < 0.011


def test_a_restart_ends_as_it_would_alone(device):
    rng = np.random.default_rng(2)
    singles = [wf.cp(NOISY, 3, init="random", random_state=rng, device=device) for _ in range(5)]
    alone = min(singles, key=lambda model: model.rel_error)
    together = wf.cp(NOISY, 3, init="random", n_init=5, random_state=2, device=device)
    assert distance(together.history, alone.history) < 1e-9


@pytest.mark.parametrize("fixed", [[0], [-1], [0, 2]])
def test_fixed_modes_stay_bit_for_bit(fixed, device):
    weights, factors = wf.cp(NOISY, 3, device=device)
    fixed_here = [mode % 3 for mode in fixed]
    start = [-3 * f[:, ::-1] if m in fixed_here else f[::-1] for m, f in enumerate(factors)]
    model = wf.cp(NOISY, 3, init=start, fixed_modes=fixed, n_init=2, random_state=0, device=device)
    assert all(np.array_equal(model.factors[mode], start[mode]) for mode in fixed)
    assert distance(model.weights * 3 ** len(fixed), weights[::-1]) < 1e-2
    assert model.rel_error == pytest.approx(true_error(NOISY, model))


def test_ridge_shrinks_by_its_formula(device):
    x = low_rank(rank=1)
    model = wf.cp(x, 1, ridge=0.5, device=device)
    assert model.weights[0] == pytest.approx(np.linalg.norm(x) / 1.5, rel=1e-4)
    assert model.rel_error == pytest.approx(1 / 3, rel=1e-3)


def test_degeneracy_warns_and_ridge_cures_it(device):
    x = np.zeros((2, 2, 2))
    x[0, 0, 1] = x[0, 1, 0] = x[1, 0, 0] = 1  # rank 3, but a limit of tensors of rank 2
    with pytest.warns(UserWarning, match="degenerate.*ridge"):
        wf.cp(x, 2, max_iter=300, tol=0, init="random", random_state=0, device=device)
    assert wf.cp(x, 2, ridge=0.05, random_state=0, device=device).weights.max() < 2


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize("init", ["svd", "random"])
def test_constant_tensor_is_exact(value, dtype, init, device):
    x = np.full((2, 3, 4), value, dtype)
    for seed in range(5):
        model = wf.cp(x, 2, init=init, random_state=seed, device=device)
        assert model.converged
        assert model.rel_error <= 1e-6 * value
        assert np.abs(model.to_dense() - x).max() <= 3e-6 * value


def test_two_cells_and_a_zero_slice(device):
    x = np.zeros((10, 10, 10), np.float32)
    x[1, 2, 3], x[4, 5, 6] = 1, 1
    model = wf.cp(x, 2, random_state=0, device=device)
    assert model.rel_error < 1e-6
    assert all(np.abs(factor[0]).max() < 1e-6 for factor in model.factors)


@SPURIOUS
@pytest.mark.parametrize("rank", [20, 70, 128, 130])
def test_rank_above_the_sizes(rank, device):
    x = low_rank((6, 7, 8), 5).astype(np.float32)
    model = wf.cp(x, rank, max_iter=30, tol=0, random_state=0, device=device)
    assert model.rel_error < 1e-3
    assert model.rel_error == pytest.approx(true_error(x, model), rel=0.2)


def test_fast_precision_reports_its_own_error(device):
    x = low_rank((40, 50, 60), 3).astype(np.float32)
    model = wf.cp(x, 3, precision="fast", device=device)
    assert model.rel_error < 5e-3
    assert model.rel_error == pytest.approx(true_error(x, model), rel=0.2)


def test_callback_sees_the_error_and_can_stop(device):
    seen = []

    def callback(n_iter, rel_error):
        seen.append((n_iter, rel_error))
        return n_iter >= 12

    model = wf.cp(NOISY, 3, callback=callback, device=device)
    assert model.n_iter == 12
    assert seen == [(n, pytest.approx(model.history[n - 1])) for n in (6, 12)]


def test_interrupt_leaves_the_device_usable(device):
    def interrupt(n_iter, rel_error):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        wf.cp(NOISY, 3, callback=interrupt, device=device)
    assert wf.cp(NOISY, 3, device=device).converged


@pytest.mark.parametrize("progress", [True, False, None])
def test_progress_bar(progress, capsys):
    wf.cp(NOISY, 3, progress=progress, device="cpu")
    out, err = capsys.readouterr()
    assert out == ""
    assert ("CP sweeps" in err) == bool(progress)


def test_long_fit_at_a_terminal_shows_a_bar(capsys, monkeypatch):
    monkeypatch.setattr("warpfit.runtime.progress.QUIET_SECONDS", 0)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    wf.cp(NOISY, 3, device="cpu")
    assert "CP sweeps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "reference"),
    [
        ("tensors/amino_acids.npz", 0.025049),
        ("genes/tcell_activation.npz", 0.01504),
        ("genes/ifn_beta_ms.npz", 0.26002),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@SPURIOUS
def test_real_data(file, reference, dtype, data, device):
    x = wf.read(data / file, key="x")
    model = wf.cp(x, 3, dtype=dtype, random_state=0, device=device)
    assert true_error(x, model) < reference + 1e-4
    assert model.rel_error == pytest.approx(true_error(x, model), rel=1e-4)


@SPURIOUS
def test_covid_serology_needs_restarts(device):
    x = tl.datasets.load_covid19_serology().tensor
    assert true_error(x, wf.cp(x, 3, n_init=8, random_state=0, device=device)) < 0.46971 + 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "rank", "share"), [((256, 3, 3, 256), 4, 1), ((600,) * 3, 20, 0.15)]
)
def test_extra_memory_is_small_and_given_back(shape, rank, share):
    x = torch.randn(shape, device="cuda")
    with warnings.catch_warnings(action="ignore"):
        wf.cp(x, rank, max_iter=6)  # cuBLAS allocates its workspace once
        before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        torch.cuda.reset_peak_memory_stats()
        wf.cp(x, rank, max_iter=6)
    assert torch.cuda.max_memory_allocated() - before[0] < share * x.nbytes
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == before


@pytest.mark.gpu
def test_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        model = wf.cp(torch.from_numpy(NOISY).cuda(), 3)
        assert model.rel_error == pytest.approx(true_error(wide(NOISY), model))
