"""Whole calls that compress, fit and polish, beside the same calls on the data itself."""

from functools import partial
from statistics import median
from unittest.mock import patch

import torch

import warpfit as wf
from benchmarks import peers
from benchmarks.cp import describe, true_error
from benchmarks.large import counting_loads, on_host
from benchmarks.measure import Row, checked, peak_bytes, timed
from warpfit.solvers.als import sketching


def hard(shape, rank, device="cuda", seed=0):
    """Any two components have a cosine of 0.8 in every mode. The noise is a tenth of the norm."""
    torch.manual_seed(seed)
    root = torch.linalg.cholesky(torch.full((rank, rank), 0.8).fill_diagonal_(1))
    first, *others = ((torch.linalg.qr(torch.randn(n, rank)).Q @ root.T).to(device) for n in shape)
    x = (first @ peers.khatri_rao(others).T).view(shape)
    spread = 0.1 * float(x.norm(dim=-1).norm()) / x.numel() ** 0.5
    for part in x.split(64):
        part.add_(torch.randn_like(part), alpha=spread)
    return x


def unsketched(call):
    with patch.object(sketching, "applies", return_value=False):
        return call()


def _both(x, rank, seed, **options):
    """The times with a sketch and without, and how far the first error is above the second."""
    call = partial(wf.cp, x, rank, random_state=seed, **options)
    (ours, model), (plain, direct) = timed(call), timed(partial(unsketched, call))
    checked(abs(model.rel_error - true_error(torch.as_tensor(x), model)), 1e-6)
    return ours, plain, model.rel_error / direct.rel_error - 1, model.n_iter, direct.n_iter


def _row(name, runs):
    """The first run is the warm-up."""
    ours, plain, excess, sweeps, direct = zip(*runs[1:], strict=True)
    note = (
        f"{median(sweeps):.0f} sweeps for {median(direct):.0f}; error {max(excess):+.1e} at worst"
    )
    return Row(name, median(ours), {"no sketch": median(plain)}, note=note)


def whole_call(shape, rank, n_init, device="cuda", **options):
    runs = []
    for seed in (0, 0, 1, 2, 3, 4):
        x = hard(shape, rank, device, seed)
        runs.append(_both(x, rank, seed, n_init=n_init, **options))
    name = f"default call, hard {describe(x, rank)}" + f", {n_init} starts" * (n_init > 1)
    return _row(name + ", CPU" * (device == "cpu"), runs)


def nonnegative(shape, rank):
    torch.manual_seed(0)
    first, *others = (torch.rand(size, rank, device="cuda") for size in shape)
    x = (first @ peers.khatri_rao(others).T).view(shape)
    x.add_(torch.randn_like(x), alpha=0.1 * float(x.square().mean().sqrt()))
    runs = [_both(x, rank, seed, n_init=8, nonnegative=True) for seed in (0, 0, 1, 2)]
    return _row(f"non-negative call, uniform {describe(x, rank)}, 8 starts", runs)


def no_low_rank(shape, rank, device="cuda"):
    x = torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(0))
    runs = [_both(x, rank, seed) for seed in (0, 0, 1, 2, 3, 4)]
    return _row(f"default call, noise {describe(x, rank)}" + ", CPU" * (device == "cpu"), runs)


def indian_pines(rank):
    from tensorly.datasets import load_indian_pines

    x = torch.tensor(load_indian_pines().tensor, dtype=torch.float64)
    runs = [_both(x, rank, seed) for seed in (0, 0, 1, 2)]
    return _row(f"default call, Indian Pines rank {rank}, CPU", runs)


def streamed(shape, rank, budget=4 * 10**9):
    x, cases = hard(shape, rank), {}
    call = partial(wf.cp, on_host(x), rank, device="cuda", max_memory=budget, random_state=0)
    call()
    for case, fit in {"sketch": call, "no sketch": partial(unsketched, call)}.items():
        with counting_loads() as sent:
            ms, (peak, model) = timed(partial(peak_bytes, fit))
        checked(abs(model.rel_error - true_error(x, model)), 1e-6)
        cases[case] = {"ms": ms, "passes": sum(sent) / x.nbytes, "sweeps": model.n_iter}
        cases[case] |= {"error": model.rel_error, "peak GB": checked(peak, budget) / 1e9}
    name = (
        f"streamed call, hard {describe(x, rank)}, {x.nbytes / 1e9:.1f} GB in {budget / 1e9:.0f} GB"
    )
    note = "{sketch[passes]:.1f} passes for {no sketch[passes]:.1f}".format(**cases)
    return Row(
        name,
        cases["sketch"]["ms"],
        {"no sketch": cases["no sketch"]["ms"]},
        None,
        None,
        note,
        cases=cases,
    )


def rank_choice(shape, rank, ranks, device="cuda"):
    x = hard(shape, rank, device)
    call = partial(wf.select_rank, x, ranks, random_state=0)
    call()
    (ours, choice), (plain, direct) = timed(call), timed(partial(unsketched, call))
    error = checked(
        abs(choice.table["train_error"][rank] - true_error(x, choice.models[rank])), 1e-6
    )
    name = f"select_rank, {ranks.start} to {ranks[-1]} by {ranks.step}, hard {describe(x, rank)}"
    cases = {"sketch": choice.table.to_dict("list"), "no sketch": direct.table.to_dict("list")}
    note = f"rank {choice.rank}, and {direct.rank} with no sketch"
    name += ", CPU" * (device == "cpu")
    return Row(name, ours, {"no sketch": plain}, None, error, note, cases=cases)


GPU_WORKLOADS = {
    "sketch-call": partial(whole_call, (1000,) * 3, 32, 8),
    "sketch-one-start": partial(whole_call, (1000,) * 3, 32, 1),
    "sketch-nonnegative": partial(nonnegative, (1000,) * 3, 32),
    "sketch-noise": partial(no_low_rank, (1000,) * 3, 32),
    "sketch-streamed": partial(streamed, (1600,) * 3, 32),
    "sketch-ranks": partial(rank_choice, (1000,) * 3, 32, range(4, 41, 4)),
}
CPU_WORKLOADS = {
    "sketch-cpu": partial(whole_call, (300,) * 3, 12, 8, "cpu"),
    "sketch-cpu-one-start": partial(whole_call, (300,) * 3, 12, 1, "cpu"),
    "sketch-cpu-noise": partial(no_low_rank, (300,) * 3, 12, "cpu"),
    "sketch-cpu-real": partial(indian_pines, 10),
    "sketch-cpu-ranks": partial(rank_choice, (300,) * 3, 12, range(4, 21, 4), "cpu"),
}
