"""The driver, on a method that is only a start, a step and a loss."""

import gc
import weakref

import numpy as np
import pytest
import torch

import warpfit as wf
from tests.helpers import low_rank
from warpfit.solvers.driver import Driver, Method


class Halving(Method):
    """Start n is 2ⁿ, and is halved until it is at most 1. A result is (n, steps)."""

    title, check_interval = "halving", 3

    def __init__(self, n_init, wave_size, max_iter=100, device="cpu"):
        self.n_init, self.wave_size, self.max_iter = n_init, wave_size, max_iter
        self.device, self.sizes = torch.device(device), []

    def start(self, numbers):
        super().start(numbers)
        self.numbers = np.array(numbers)
        self.values = torch.tensor(2.0**self.numbers, device=self.device)

    def halve(self):
        self.values /= 2

    def stepper(self, graphs):
        self.replay = graphs.replay(self.halve, self.device, capture=self.values.is_cuda)
        self.sizes.append(len(self.values))
        return self.step

    def step(self, count):
        for _ in range(count):
            self.replay()
        for status, value in zip(self.statuses, self.values.tolist(), strict=True):
            status.converged = value <= 1

    def finish(self, models):
        return [(int(self.numbers[model]), self.n_iter) for model in models]

    def loss(self, model):
        return abs(model[0] - 5)

    def keep(self, models):
        self.numbers, self.values = self.numbers[models], self.values[models]
        self.statuses = [self.statuses[model] for model in models]

    def rel_error(self, results):
        return float(self.values.min())


@pytest.mark.parametrize("wave_size", [1, 4, 12])
def test_each_start_ends_at_its_first_check_after_convergence(wave_size, device):
    found = sorted(Driver().each(Halving(12, wave_size, device=device)))
    assert found == [(n, max(-(-n // 3) * 3, 3)) for n in range(12)]


def test_ended_models_are_dropped_once_they_are_half():
    Driver().fit(method := Halving(16, 16))
    assert method.sizes == [16, 6, 3]


def test_the_last_interval_is_cut_to_max_iter():
    assert dict(Driver().each(Halving(9, 9, max_iter=5))) == {n: 3 + 2 * (n > 3) for n in range(9)}


@pytest.mark.parametrize("wave_size", [1, 5])
def test_the_best_comes_first_and_only_chosen_runners_up_stay(wave_size):
    method = Halving(9, wave_size)
    assert Driver().fit(method) == [(5, 6)]
    method.runner_up = lambda model: model[0]
    best, *others = Driver().fit(method)
    assert (best, sorted(others)) == ((5, 6), [0, 1, 2, 3, 4, 6, 7, 8])


def test_a_callback_ends_the_wave_and_begins_no_other():
    calls = []
    driver = Driver(callback=lambda *arguments: calls.append(arguments) or len(calls) == 3)
    found = [*driver.each(Halving(20, 5))]
    assert [n_iter for n_iter, _ in calls] == [3, 6, 3]
    assert (driver.interrupted, found[5:]) == (True, [(n, 3) for n in range(5, 10)])


def test_a_method_is_freed_without_the_collector(device):
    gc.disable()
    try:
        Driver().fit(method := Halving(2, 2, device=device))
        alive = weakref.ref(method)
        del method
        assert alive() is None
    finally:
        gc.enable()


X = abs(low_rank(noise=0.3))
GAPPED = np.where(np.arange(len(X))[:, None, None] == 0, np.nan, X)
DOUBTFUL = {
    "cp": lambda: wf.cp(X, 3, max_iter=1),
    "cp, an empty slice": lambda: wf.cp(GAPPED, 2, max_iter=1, tol=0),
    "tucker": lambda: wf.tucker(X, 3, max_iter=1, nonnegative=True),
    "select_rank": lambda: wf.select_rank(X, [2], max_iter=1, n_init=2),
    "consensus_nmf": lambda: wf.consensus_nmf(X[0], 2, n_init=2, max_iter=1),
    "NMF.fit": lambda: wf.NMF(2, max_iter=1).fit(X[0]),
    "NMF.fit_transform": lambda: wf.NMF(2, max_iter=1).fit_transform(X[0]),
    "SemiSupervisedNMF": lambda: wf.SemiSupervisedNMF(max_iter=1).fit(X[0], np.zeros(len(X[0]))),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_warning_points_at_the_callers_line(name):
    with pytest.warns(UserWarning, match="did not converge|no observed cell|recurs") as seen:
        DOUBTFUL[name]()
    assert {(w.filename, w.lineno) for w in seen} == {
        (__file__, DOUBTFUL[name].__code__.co_firstlineno)
    }
