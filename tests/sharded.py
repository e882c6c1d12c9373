"""Checks that every process of a torchrun job makes: `-m tests.sharded DEVICE BACKEND FOLDER`."""

import os
import sys
import warnings
from collections import ChainMap
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import warpfit as wf
from tests.helpers import distance, low_rank
from tests.large import (
    FITS,
    MATRIX,
    SEEN,
    START,
    X,
    cp,
    difference,
    fitted,
    hard,
    nmf,
    ranks,
    sketching_always,
    thinned,
    tucker,
)
from warpfit.cli.processes import Processes
from warpfit.data.inputs.shards import Replicated
from warpfit.data.inputs.wrappers import Labelled
from warpfit.data.operands import stream
from warpfit.data.operands.make import dense as dense_source
from warpfit.data.operands.make.sparse import SparseBuilder
from warpfit.runtime.device import choose_device
from warpfit.runtime.group import Group

DEVICE, BACKEND, FOLDER = sys.argv[1:]
# With more processes than cores, these checks run a quarter sooner if threads do not preempt.
with suppress(AttributeError, OSError):  # only Linux has this policy
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
dist.init_process_group(BACKEND, timeout=timedelta(seconds=120))
RANK, SIZE = dist.get_rank(), dist.get_world_size()
if DEVICE == "cuda":
    torch.cuda.set_device(RANK % torch.cuda.device_count())
MESH = init_device_mesh(DEVICE, (SIZE,))
IS_LAST = RANK == SIZE - 1


def as_dtensor(own, mode, shape):
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(own.to(DEVICE), MESH, [Shard(mode)], shape=shape, stride=stride)


def sharded(x, mode=0, cuts=None):
    whole = torch.from_numpy(x)
    own = whole.tensor_split(SIZE if cuts is None else cuts, mode)[RANK]
    return as_dtensor(own, mode % x.ndim, whole.shape)


@cache
def unsharded_results():
    """Each process makes some of them."""
    own = {name: fitted(name, device=DEVICE) for name in [*FITS][RANK::SIZE]}
    dist.all_gather_object(shares := [None] * SIZE, own)
    return ChainMap(*shares)


def assert_same(name, held, **more):
    expected = unsharded_results()[name]
    assert difference(fitted(name, held, **more), expected) < 1e-7, name


def check_fits_are_those_of_one_process():
    for name in FITS:
        for mode in (0, -1) if SIZE < 3 else (-1,):  # later checks take modes 0 and 1
            assert_same(name, lambda x, mode=mode: sharded(x, mode))
    assert_same("cp with a mask", sharded, mask=sharded(SEEN))
    for fit, x in ((cp, X), (tucker, X), (nmf, MATRIX)):
        assert difference(fit(sharded(x), dtype="float32"), fit(x, dtype="float32")) < 1e-3


def check_sparse_shards_may_be_held_or_streamed():
    processes = Processes(DEVICE, Group(dist.group.WORLD, choose_device(DEVICE)), True)

    def own(x):
        return processes.local_shard(Labelled.plain(x), None)

    names = [
        "cp",
        "cp with NaN",
        "cp of stored entries",
        "cp centred",
        "cp with both",
        "tucker",
        "tucker with NaN",
        "nmf kl",
    ]
    with patch.object(SparseBuilder, "_fits_on_device", lambda _: RANK > 0):
        for name in (f"sparse {name}" for name in names):
            assert difference(fitted(name, own, device=DEVICE), fitted(name, device=DEVICE)) < 1e-7
        x, options = thinned(X), {"center": 0, "device": DEVICE}
        assert difference(ranks(own(x), **options), ranks(x, **options)) < 1e-6

    counts = np.random.default_rng(0).poisson(1 + 9 * np.kron(np.eye(3), np.ones((20, 8))))
    find = partial(wf.gene_programs, n_components=3, n_init=4, dtype="float64", device=DEVICE)
    found = find(Replicated(counts, processes.group), random_state=RANK)
    assert distance(found.usages, find(counts, random_state=0).usages) < 1e-6


def check_ranks_are_compared_as_in_one_process():
    for x, mode, options in [
        (X, 0, {}),
        (X, 2, {"mask": SEEN, "center": 2}),
        (X.clip(0), 1, {"loss": "poisson"}),
        (MATRIX, 0, {"model": "nmf"}),
        (X, 0, {"model": "tucker"}),
    ]:
        found = ranks(sharded(x, mode), **options | {"random_state": RANK})
        assert difference(found, ranks(x, device=DEVICE, **options)) < 1e-6, options


def check_sketches_are_those_of_one_process():
    x, options = hard((50, 45, 40), 2), {"max_iter": 500, "tol": 1e-6}
    with sketching_always() as kept:
        for fit, own in [(cp, {"rank": 2, "n_init": 2}), (ranks, {})]:
            expected = fit(x, device=DEVICE, **options | own)
            for held in (sharded(x, 1), sharded(x, 0, [0, 1][: SIZE - 1])):
                assert difference(fit(held, **options | own), expected) < 1e-6
    assert kept == [True] * 15


def check_shards_may_be_empty_or_one_slice():
    for name in FITS:
        assert_same(name, lambda x: sharded(x, 0, [0, 1][: SIZE - 1]))


def check_processes_may_differ_in_layout_and_memory():
    def held(x):
        own = sharded(x, 1).to_local()
        return as_dtensor(own.mT.contiguous().mT if IS_LAST else own, 1, x.shape)

    with (
        patch.object(dense_source.DenseBuilder, "_fits_on_device", lambda _: RANK > 0),
        patch.object(stream, "_LARGEST_SLAB", 4000),
    ):
        for name in FITS:
            assert_same(name, held)


def check_each_process_gets_the_same_model_without_a_seed():
    with warnings.catch_warnings():  # three sweeps leave some random starts degenerate
        warnings.filterwarnings("ignore", "the CP model is degenerate")
        model = wf.cp(sharded(X), 3, init="random", max_iter=3, tol=0)
    dist.all_gather_object(models := [None] * SIZE, model.to_dense().cpu())
    assert type(model.weights) is torch.Tensor
    assert distance(models[RANK], models[0]) < 1e-12
    assert distance(model.transform(sharded(X, 1)), model.transform(X)) < 1e-9
    for mode in (0, 1):
        found, held = (wf.diagnose(model, x, mode=mode)["residual"] for x in (sharded(X), X))
        assert distance(found, held) < 1e-9
    estimator = wf.NMF(3, tol=0.01).fit(sharded(MATRIX))
    assert distance(estimator.transform(sharded(MATRIX, 1)), estimator.transform(MATRIX)) < 1e-7
    replicated = DTensor.from_local(torch.tensor(X, device=DEVICE), MESH, [Replicate()])
    assert_same("cp", lambda _: replicated)


def check_a_sweep_sends_the_same_whatever_the_length():
    def sent(fit, shape, sweeps, **options):
        x = sharded(abs(low_rank(shape, 5, noise=0.3)))
        with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            fit(x, max_iter=sweeps, **options)
        return sum(call.args[0].nbytes for call in spy.call_args_list)

    for fit, rest, options in [
        (cp, (9, 8), {}),
        (cp, (9, 8), {"nonnegative": True, "callback": lambda *_: None}),
        (tucker, (9, 8), {}),
        (tucker, (9, 8), {"nonnegative": True}),
        (nmf, (20,), {}),
        (nmf, (20,), {"solver": "mu", "beta_loss": 1}),
    ]:
        short, long = (
            sent(fit, (size, *rest), 24, **options) - sent(fit, (size, *rest), 12, **options)
            for size in (30, 300)
        )
        assert short == long > 0


def check_one_process_can_stop_all_and_they_resume():
    for name in ("cp restarts", "tucker non-negative"):
        path = Path(FOLDER, name)
        stop = (lambda *_: True) if IS_LAST else None
        assert len(fitted(name, sharded, checkpoint=path, callback=stop)[1]) <= 6
        assert_same(name, lambda x: sharded(x, 1), checkpoint=path)
    for _ in range(2):
        assert_same("nmf restarts", sharded, checkpoint=Path(FOLDER, "nmf"))
    with pytest.raises(ValueError, match="is of other data"):
        fitted("nmf restarts", lambda x: sharded(2 * x), checkpoint=Path(FOLDER, "nmf"))


def check_a_fault_in_one_process_is_an_error_in_all():
    bad = MATRIX.copy()
    bad[-1, 5] = -1
    with pytest.raises(ValueError, match=r"has -1 at \[60, 5\]"):
        nmf(sharded(bad))
    bad[-1, 5] = np.inf
    with pytest.raises(ValueError, match=r"infinity.* at \[60, 5\]"):
        tucker(sharded(bad), 2)
    own = sharded(X).to_local()
    for spoilt, words in [(own[:, 1:], "does not fit"), (own[1:], "slices along mode 0")]:
        with pytest.raises(ValueError, match=words):
            cp(as_dtensor(spoilt if IS_LAST else own, 0, X.shape))
    with pytest.raises(MemoryError, match="needs at least"):
        cp(sharded(X), max_memory=100 if IS_LAST else None)
    with pytest.raises(ValueError, match="mask must have the shape"):
        cp(sharded(X), mask=SEEN[1:] if IS_LAST else SEEN)
    if SIZE > 1:
        with pytest.raises(ValueError, match="dtype of x must be the same"):
            cp(as_dtensor(own.float() if IS_LAST else own, 0, X.shape))
        with pytest.raises(ValueError, match="rank must be the same in every process"):
            cp(sharded(X), 2 + IS_LAST)
        with pytest.raises(ValueError, match="model must be the same"):
            wf.cp(X, 2, max_iter=1 + IS_LAST, tol=0).transform(sharded(X, 1))
        with pytest.raises(ValueError, match="components_ must be the same"):
            wf.NMF(2, max_iter=1 + IS_LAST, tol=0).fit(MATRIX).transform(sharded(MATRIX, 1))
    with pytest.raises(ZeroDivisionError if IS_LAST else RuntimeError, match="division by zero"):
        cp(sharded(X), callback=lambda *_: IS_LAST and 1 / 0)
    assert_same("cp", sharded)


def check_what_cannot_be_sharded_says_so():
    with pytest.raises(ValueError, match="sharded along one mode only"):
        cp(DTensor.from_local(torch.tensor(X, device=DEVICE), MESH, [Partial()]))
    with pytest.raises(ValueError, match="sharded data"):
        wf.consensus_nmf(sharded(MATRIX), 2)
    with pytest.raises(TypeError, match="only cp, tucker, NMF and select_rank take"):
        wf.KMeans(2).fit(sharded(MATRIX))
    with pytest.raises(TypeError, match="full_tensor"):
        cp(sharded(X), init=[*map(sharded, START)])


def end_with_a_death():
    """The process leaves with status 0, so that torchrun does not step in."""
    with pytest.raises(ConnectionError, match="another process of this job has failed"):
        cp(sharded(X), callback=lambda *_: IS_LAST and os._exit(0))


warnings.simplefilter("error", UserWarning)
for name, check in [*globals().items()]:
    if name.startswith("check_"):
        check()
if SIZE > 1 and BACKEND == "gloo":
    end_with_a_death()
print(f"process {RANK} passed", flush=True)
os._exit(0)
