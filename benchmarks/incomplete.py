"""The workloads of CP with missing cells, bounds or a sparse tensor."""

from functools import partial
from statistics import mean, median

import tensorly as tl
import torch
from tensorly.decomposition import parafac

import warpfit as wf
from benchmarks import peers
from benchmarks.cp import describe, planted, true_error
from benchmarks.measure import Row, call_ms, checked, distance, peak_bytes, read_ms, sweep_ms, timed


def observed_error(x, mask, model):
    weights, (first, *others) = model
    error = (x - ((first * weights) @ peers.khatri_rao(others).T).view(x.shape)) * mask
    return float(error.double().norm() / (x * mask).double().norm())


def masked(shape, rank, share):
    """TensorLy runs its default call; and from a random start, only until it stops gaining."""

    def by_tensorly(**options):
        with tl.backend_context("pytorch"):
            return parafac(x * mask, rank, mask=mask.float(), random_state=seed, **options)

    cases = {}
    for seed in range(3):
        x = planted(shape, rank, seed=seed)
        mask = torch.rand_like(x) >= share
        peak, model = peak_bytes(partial(wf.cp, x, rank, mask=mask))
        case = {"ours": call_ms(partial(wf.cp, x, rank, mask=mask), 3), "sweeps": model.n_iter}
        case |= {"our error": observed_error(x, mask, model), "extra memory": peak / x.nbytes}
        case["error"] = checked(abs(model.rel_error - case["our error"]), 1e-6)
        _, errors = by_tensorly(init="random", return_errors=True)
        enough = 1 + next(i for i, error in enumerate(errors) if error <= 1.001 * min(errors))
        runs = {
            "TensorLy": {},
            "TensorLy, random": {"init": "random", "n_iter_max": enough, "tol": 0},
        }
        for peer, options in runs.items():
            case[peer], theirs = timed(partial(by_tensorly, **options))
            case[f"{peer} error"] = observed_error(x, mask, theirs)
            checked(case["our error"] / case[f"{peer} error"], 1.0001)
        cases[f"seed {seed}"] = case

    def middle(key):
        return median(case[key] for case in cases.values())

    name, times = f"CP call, {describe(x, rank)}, {share:.0%} missing", {p: middle(p) for p in runs}
    return Row(name, middle("ours"), times, None, middle("error"), cases=cases)


def nonnegative(shape, rank):
    torch.manual_seed(0)
    first, *others = (torch.randn(size, rank, device="cuda").relu() for size in shape)
    x = (first @ peers.khatri_rao(others).T).view(shape)
    x.add_(torch.randn_like(x), alpha=0.1 * float(x.std())).relu_()

    def fit(sweeps):
        return wf.cp(
            x, rank, nonnegative=True, init="random", max_iter=sweeps, tol=0, random_state=1
        )

    model = fit(72)
    checked(-min(float(factor.min()) for factor in model.factors), 0)
    error = checked(abs(model.history[0] - true_error(x, fit(1))), 1e-5)
    name, note = f"non-negative sweep, {describe(x, rank)}", f"relative error {model.rel_error:.4f}"
    return Row(name, sweep_ms(fit, 12, 72, 3), {}, 2 * read_ms(x), error, note)


def by_rows(shape, rank, dtypes, kinds, lengths):
    """Sweeps beside the plain one. Cells are missing as NaN, at random or in whole fibres."""
    cases = {}
    for dtype in dtypes:
        x, times = planted(shape, rank, dtype).abs_(), []
        shares = {"10 % missing": 0.1, "both": 0.1, "0.5 % missing": 0.005, "fibres": 0.1}
        for kind in ("plain", *kinds):
            draws = torch.rand_like(x[:, :1] if kind == "fibres" else x)
            data = x.masked_fill(draws < shares.get(kind, 0), torch.nan)
            options = {"init": "random", "tol": 0, "random_state": 1}
            fit = partial(
                wf.cp, data, rank, nonnegative=kind in ("non-negative", "both"), **options
            )
            first = observed_error(x, data.isfinite(), fit(max_iter=1))
            error = checked(abs(fit(max_iter=12).history[0] - first), 1e-5)
            ms = sweep_ms(lambda sweeps, fit=fit: fit(max_iter=sweeps), *lengths, 3)
            times.append(ms)
            cases[f"{describe(x, rank)}, {kind}"] = {
                "ms": ms,
                "of plain": ms / times[0],
                "error": error,
            }
    slowest = max(case["ms"] for case in cases.values())
    return Row(f"the slowest kind of sweep, {shape}, rank {rank}", slowest, cases=cases)


def tucker_by_rows(shape, rank, device, long):
    x = planted(shape, rank, torch.float64, device).abs_()
    holed, cases = x.masked_fill(torch.rand_like(x) < 0.1, torch.nan), {}
    for kind, data, bounded in [
        ("10 % missing", holed, False),
        ("non-negative", x, True),
        ("both", holed, True),
    ]:
        fit = partial(wf.tucker, data, rank, nonnegative=bounded, tol=0)
        cases[kind] = {"ms": sweep_ms(lambda sweeps, fit=fit: fit(max_iter=sweeps), 10, long, 3)}
    return Row(
        f"Tucker sweep, {describe(x, rank)}, both, {device}", cases["both"]["ms"], cases=cases
    )


def skewed(shape, entries, draw=torch.randn):
    """A sparse tensor. An index is its size times u³, for uniform u, then shuffled."""
    torch.manual_seed(0)
    draws = [(size * torch.rand(entries, device="cuda").double() ** 3).long() for size in shape]
    indices = [torch.randperm(n, device="cuda")[i] for n, i in zip(shape, draws, strict=True)]
    places, values = torch.stack(indices), draw(entries, device="cuda")
    return torch.sparse_coo_tensor(places, values, shape, check_invariants=True).coalesce()


def sparse_mttkrp(shape, entries, rank):
    """The mean over the modes."""
    x = skewed(shape, entries)
    indices, values, factors = x.indices(), x.values(), peers.random_factors(x, rank)

    # PyTorch's ways to gather rows differ in speed. It gets the best.
    gathers = [
        lambda factor, index: factor[index],
        lambda factor, index: factor.index_select(0, index),
        lambda factor, index: factor.gather(0, index[:, None].expand(-1, rank)),
        lambda factor, index: factor.T.index_select(1, index).T,
    ]

    def by_torch(mode, values=values, gather=gathers[0]):
        first, second = (
            gather(factors[m].to(values.dtype), indices[m]) for m in range(3) if m != mode
        )
        terms = first.mul_(second).mul_(values[:, None])
        return terms.new_zeros(shape[mode], rank).index_add_(0, indices[mode], terms)

    cases = {
        f"mode {mode}": {
            "ours": call_ms(partial(wf.mttkrp, x, factors, mode)),
            "PyTorch": min(call_ms(partial(by_torch, mode, gather=g), 3) for g in gathers),
            "error": checked(
                distance(wf.mttkrp(x, factors, mode), by_torch(mode, values.double())), 1e-5
            ),
        }
        for mode in range(3)
    }
    start = [factor.cpu() for factor in factors]
    in_cp = sweep_ms(lambda n: wf.cp(x, rank, init=start, max_iter=n, tol=0), 6, 30, 1) / 3
    ours, theirs, error = (mean(case[k] for case in cases.values()) for k in cases["mode 0"])
    name = f"wf.mttkrp, sparse {describe(x, rank)}, {len(values):,} entries"
    note = f"a third of a CP sweep, with its solve: {in_cp:.3g} ms"
    return Row(name, ours, {"PyTorch": theirs}, None, error, note, cases=cases)


KINDS = ("non-negative", "10 % missing", "both", "0.5 % missing", "fibres")
GPU_WORKLOADS = {
    "cp-rows-small": partial(
        by_rows, (131, 77, 90), 7, [torch.float32, torch.float64], KINDS, (60, 660)
    ),
    "cp-rows-r16": partial(by_rows, (600,) * 3, 16, [torch.float32], KINDS[1:], (12, 72)),
    "cp-rows-r64": partial(by_rows, (600,) * 3, 64, [torch.float32], KINDS[1:2], (12, 42)),
    "tucker-rows": partial(tucker_by_rows, (131, 77, 90), 7, "cuda", 60),
    "cp-masked": partial(masked, (500,) * 3, 16, 0.3),
    "cp-nonnegative": partial(nonnegative, (1000,) * 3, 32),
    "mttkrp-sparse": partial(sparse_mttkrp, (200_000, 100_000, 30_000), 50_000_000, 32),
}
CPU_WORKLOADS = {"tucker-rows-cpu": partial(tucker_by_rows, (52, 27, 7), 3, "cpu", 1010)}
