"""The workloads of PARAFAC2, Poisson CP and constraints."""

import math
from contextlib import redirect_stdout, suppress
from functools import partial
from io import StringIO
from statistics import geometric_mean

import numpy as np
import tensorly as tl
import torch
from tensorly.decomposition import parafac2

import warpfit as wf
from benchmarks import peers
from benchmarks.cp import describe, true_error
from benchmarks.incomplete import observed_error, skewed
from benchmarks.measure import Row, call_ms, checked, read_ms, sweep_ms, timed
from benchmarks.real import DATA, quietly
from warpfit.constraints import L1, Smooth, Unimodal

SWEEPS = {"init": "random", "tol": 0, "random_state": 1}


def by_sweeps(method, *arguments, **options):
    return lambda sweeps: method(*arguments, **options, **SWEEPS, max_iter=sweeps)


def planted_slices(count, heights, width, rank, dtype):
    """The slices end to end, with 10 % noise, and their sizes."""
    torch.manual_seed(0)
    sizes = torch.randint(heights[0], heights[1] + 1, (count,), device="cuda")
    draw = partial(torch.randn, dtype=dtype, device="cuda")
    loadings = (torch.rand_like(draw(count, rank)) + 0.2).repeat_interleave(sizes, 0)
    x = (draw(len(loadings), rank) * loadings) @ draw(rank, width)
    return x.add_(torch.randn_like(x), alpha=0.1 * float(x.std())), sizes


def slices_error(x, model):
    weights, (a, b, c), projections = model
    pairs = zip(projections, a, strict=True)
    rows = torch.cat([own @ (b * row) for own, row in pairs])
    return true_error(x.view(-1, 1, x.shape[1]), (weights, [rows, torch.ones_like(b[:1]), c]))


def torch_parafac2_sweep(x, sizes, rank):
    """Two reads, with the slices' scores padded so that all else is batched."""
    a, b, c = (
        x.new_ones(len(sizes), rank),
        torch.eye(rank).to(x),
        torch.randn(x.shape[1], rank).to(x),
    )
    inside = torch.arange(int(sizes.max()), device=x.device) < sizes[:, None]
    places, padded = inside.flatten().nonzero()[:, 0], x.new_zeros(*inside.shape, rank)

    def solve(factor, product, *others):
        normal = math.prod(other.T @ other for other in others)
        factor.copy_(torch.linalg.solve_ex(normal, product.T).result.T)

    def sweep():
        padded.view(-1, rank)[places] = x @ c
        targets = padded * a[:, None] @ b.T
        values, vectors = torch.linalg.eigh(targets.mT @ targets)
        projections = targets @ (vectors * values.clamp(min=1e-20).rsqrt()[:, None] @ vectors.mT)
        crossed = projections.mT @ padded
        solve(a, (crossed * b).sum(1), b, c)
        solve(b, (crossed * a[:, None]).sum(0), a, c)
        solve(c, x.T @ (projections @ (b * a[:, None])).view(-1, rank)[places], a, b)

    return sweep


def parafac2_sweep(count, heights, width, rank, dtype=torch.float32, with_tensorly=True):
    x, sizes = planted_slices(count, heights, width, rank, dtype)
    groups, slices = np.arange(count).repeat(sizes.tolist()), x.split(sizes.tolist())
    fit = by_sweeps(wf.parafac2, x, rank, groups=groups)
    model = fit(12)
    error = checked(abs(model.rel_error - slices_error(x, model)), 1e-6)
    error = max(error, checked(abs(model.history[0] - slices_error(x, fit(1))), 1e-5))
    others = {"PyTorch": call_ms(torch_parafac2_sweep(x, sizes, rank), 3, calls=2)}
    if with_tensorly:
        with tl.backend_context("pytorch"):
            theirs = partial(parafac2, rank=rank, linesearch=False, tol=0, random_state=0)
            lengths = (1, 2) if count > 1000 else (1, 6)
            others["TensorLy"] = sweep_ms(lambda n: theirs(slices, n_iter_max=n), *lengths, 1)
    whole = wf.parafac2(x, rank, groups=groups)
    call = {"ms": call_ms(partial(wf.parafac2, x, rank, groups=groups), 1), "sweeps": whole.n_iter}
    name = f"PARAFAC2 sweep, {count} slices of {heights[0]} to {heights[1]} x {width}, rank {rank}"
    cases = {"the default call": call | {"relative error": whole.rel_error}}
    name += ", float64" * (dtype == torch.float64)
    return Row(name, sweep_ms(fit, 12, 72, 3), others, 2 * read_ms(x), error, cases=cases)


def torch_poisson_sweep(x, rank):
    """One multiplicative update of each mode, with one buffer for the quotients."""
    factors, quotients = [f.abs() + 0.1 for f in peers.random_factors(x, rank)], torch.empty_like(x)

    def sweep():
        for mode, factor in enumerate(factors):
            torch.mm(
                peers.khatri_rao(factors[:2]), factors[2].T, out=quotients.view(-1, x.shape[2])
            )
            torch.div(x, quotients, out=quotients)
            sums = math.prod(other.sum(0) for other in factors if other is not factor)
            factor.mul_(peers.torch_mttkrp(quotients, factors, mode) / sums).clamp_(min=1e-9)

    return sweep


def poisson_sweep(shape, rank, dtype=torch.float32):
    torch.manual_seed(0)
    first, *others = (torch.rand(size, rank, dtype=dtype, device="cuda") ** 3 for size in shape)
    x = (first @ peers.khatri_rao(others).T).view(shape)
    x = torch.poisson(x.div_(x.mean()))
    weights, (first, *others) = model = (fit := by_sweeps(wf.cp, x, rank, loss="poisson"))(20)
    rest, deviance = peers.khatri_rao(others).double(), 0
    for cells, rows in zip(x.flatten(1).split(32), (first * weights).split(32), strict=True):
        fitted = rows.double() @ rest.T
        deviance += 2 * float((cells.xlogy(cells / fitted) - cells + fitted).sum())
    error = checked(abs(model.deviance / deviance - 1), 1e-5)
    masked = by_sweeps(wf.cp, x, rank, loss="poisson", mask=torch.rand_like(x) > 0.1)
    cases = {"10 % missing": {"ms": sweep_ms(masked, 10, 30, 3)}}
    times = sweep_ms(fit, 10, 60, 3), {"PyTorch": call_ms(torch_poisson_sweep(x, rank), calls=3)}
    return Row(f"Poisson sweep, {describe(x, rank)}", *times, 3 * read_ms(x), error, cases=cases)


def sparse_poisson_sweep(shape, entries, rank):
    x = skewed(shape, entries, torch.ones)
    weights, factors = model = (fit := by_sweeps(wf.cp, x, rank, loss="poisson"))(20)
    fitted = (
        math.prod(f[i] for f, i in zip(factors, x.indices(), strict=True)).double()
        @ weights.double()
    )
    total = math.prod(factor.double().sum(0) for factor in factors) @ weights.double()
    deviance = 2 * float((x.values() * ((x.values() / fitted).log() - 1)).sum() + total)
    error = checked(abs(model.deviance / deviance - 1), 1e-5)
    squares = sweep_ms(by_sweeps(wf.cp, x, rank), 12, 72, 3)
    name = f"Poisson sweep, {'x'.join(map(str, shape))} with {x._nnz():,} entries, rank {rank}"
    return Row(name, sweep_ms(fit, 10, 70, 3), {"our least squares": squares}, None, error)


def constrained(shape, rank, device, lengths, dtype=torch.float32, missing=0.0):
    """Each constraint on the first mode, with bounds on all, beside the bounds alone."""
    torch.manual_seed(0)
    places = torch.linspace(0, 1, shape[0])[:, None] - torch.linspace(0.1, 0.9, rank)
    first, *others = [(-((rank * places) ** 2)).exp(), *(torch.rand(n, rank) for n in shape[1:])]
    x = (first.to(device, dtype) @ peers.khatri_rao(others).T.to(device, dtype)).view(shape)
    x.add_(torch.randn_like(x), alpha=0.1 * float(x.std()))
    seen, cases = torch.rand_like(x) >= missing, {}
    for constraint in (None, Unimodal(), L1(0.3), Smooth(10)):
        given = {"constraints": constraint and {0: constraint}, "mask": seen if missing else None}
        fit = by_sweeps(wf.cp, x, rank, nonnegative=True, **given)
        error = checked(abs(fit(12).history[5] - observed_error(x, seen, fit(6))), 1e-5)
        ms = sweep_ms(fit, *lengths, 3)
        cases[str(constraint)] = {
            "ms": ms,
            "ratio": ms / cases.get("None", {"ms": ms})["ms"],
            "error": error,
        }
    plain = cases.pop("None")["ms"]
    name = (
        f"the slowest constrained sweep, {describe(x, rank)}"
        + f", {missing:.0%} missing" * bool(missing)
    )
    return Row(
        name, max(case["ms"] for case in cases.values()), {"non-negative": plain}, cases=cases
    )


def to_the_loss_of(theirs, fit, loss_of):
    """Our default call, or with more starts and a finer tolerance until it is as good."""
    for options in ({}, {"tol": 1e-8}, *({"n_init": 2**k} for k in range(1, 9))):
        if (ours := loss_of(fit(**options))) <= theirs:
            return {"ms": call_ms(partial(fit, **options), 3), "options": options, "loss": ours}
    raise AssertionError(f"a loss of {ours} is above the peer's {theirs}")


def beside_each_seed(name, peer, run_peer, fit, loss_of):
    """Which local minimum a start ends in is luck, on both sides."""
    cases = {}
    for seed in range(10):
        ms, loss = run_peer(seed)
        found = to_the_loss_of(loss, partial(fit, random_state=seed), loss_of)
        cases[f"seed {seed}"] = found | {peer: ms, "its loss": loss}
    ours, theirs = (geometric_mean(case[key] for case in cases.values()) for key in ("ms", peer))
    least = min(case[peer] / case["ms"] for case in cases.values())
    return Row(name, ours, {peer: theirs}, note=f"least ratio {least:.1f}", cases=cases)


def bike_trips():
    slices = [city.astype(float) for city in np.load(DATA / "tensors/bike_trips.npz").values()]

    def run_peer(seed):
        ms, (_, errors) = timed(partial(parafac2, slices, 4, random_state=seed, return_errors=True))
        return ms, float(errors[-1])

    fit = partial(wf.parafac2, slices, 4, device="cpu")
    return beside_each_seed(
        "PARAFAC2 of the bike trips, rank 4", "TensorLy", run_peer, fit, lambda m: m.rel_error
    )


def umls():
    """The loss is the negative log-likelihood. pyttb gets whichever of its methods ends soonest."""
    import pyttb

    x = wf.read(DATA / "tensors/umls.tns.gz").astype(float)
    theirs = pyttb.sptensor(np.array(x.coords).T, x.data[:, None], x.shape)

    def run_peer(seed):
        runs = []
        for method in ("pdnr", "pqnr", "mu"):
            np.random.seed(seed)
            limit = min([60, *(ms / 1000 + 1 for ms, _ in runs)])
            call = partial(pyttb.cp_apr, theirs, 10, algorithm=method, stoptime=limit, printitn=0)
            with suppress(AssertionError), quietly(), redirect_stdout(StringIO()):  # pqnr can fail
                ms, (_, _, output) = timed(call)
                runs.append((ms, -float(output["obj"])))
        return min(runs)

    fit = partial(wf.cp, x, 10, loss="poisson", device="cpu")
    return beside_each_seed(
        "Poisson CP of umls, rank 10", "pyttb", run_peer, fit, lambda m: m.deviance / 2 + x.nnz
    )


GPU_WORKLOADS = {
    "parafac2-large": partial(parafac2_sweep, 200, (1000, 3000), 2000, 20),
    "parafac2-many": partial(parafac2_sweep, 5000, (20, 180), 300, 8),
    "parafac2-many-float64": partial(parafac2_sweep, 5000, (20, 180), 300, 8, torch.float64, False),
    "poisson-600": partial(poisson_sweep, (600,) * 3, 16),
    "poisson-600-float64": partial(poisson_sweep, (600,) * 3, 16, torch.float64),
    "poisson-sparse": partial(sparse_poisson_sweep, (100_000, 50_000, 1000), 20_000_000, 16),
    "constrained-600": partial(constrained, (600,) * 3, 16, "cuda", (12, 132)),
    "constrained-600-missing": partial(constrained, (600,) * 3, 16, "cuda", (12, 72), missing=0.1),
    "constrained-small": partial(constrained, (131, 77, 90), 5, "cuda", (60, 660)),
    "constrained-long": partial(constrained, (20_000, 100, 100), 8, "cuda", (12, 72)),
}
CPU_WORKLOADS = {
    "constrained-cpu": partial(constrained, (131, 77, 90), 5, "cpu", (12, 312), torch.float64),
    "constrained-cpu-large": partial(constrained, (300,) * 3, 16, "cpu", (6, 24), torch.float64),
}
if (DATA / "tensors").exists():
    CPU_WORKLOADS |= {"parafac2-bikes": bike_trips, "poisson-umls": umls}
