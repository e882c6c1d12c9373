"""The host's side of every iterative fit.

A `Method` supplies a start, a step and a loss. The `Driver` does the rest: restarts in waves, the
interval between checks, CUDA graphs, progress, the callback and checkpoints.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from warpfit.data.storage.checkpoint import NO_CHECKPOINT, Checkpoint
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda.graph import Graphs
from warpfit.runtime.group import ALONE, Group
from warpfit.runtime.progress import progress_bar
from warpfit.runtime.warning import warn

Model = TypeVar("Model")
Step = Callable[[int], None]
Callback = Callable[[int, float], bool | None]


@dataclass(kw_only=True)
class Status:
    converged: bool = False  # which the method sets
    ended: bool = False  # which the driver sets


class Method(ABC, Generic[Model]):
    """A way to fit `n_init` models. It holds one wave of them, which step side by side."""

    title: str  # of the progress bar
    note = ""  # beside that bar, where there is no `rel_error`
    max_iter: int
    check_interval = 1
    early_check = 0  # an `n_iter` at which to check too
    n_init = wave_size = 1
    idle_share = 0.5  # of a wave, that may have ended. Dropping them costs a new graph.

    n_iter: int  # of the wave. The driver counts on from where `start` or `resume` leaves it
    statuses: Sequence[Status]  # one for each model of the wave

    def start(self, numbers: range) -> None:
        """Begin a wave with these of the `n_init` starts, or with the first few of them."""
        self.n_iter, self.statuses = 0, [Status() for _ in numbers]

    @abstractmethod
    def stepper(self, graphs: Graphs) -> Step:
        """A function that makes so many steps, and then tests for convergence.

        What it passes through `graphs` is replayed on a GPU, until the wave changes.
        """

    @abstractmethod
    def finish(self, models: list[int]) -> Iterable[Model]:
        """The results of these models of the wave."""

    # For restarts

    def loss(self, model: Model) -> float:
        raise NotImplementedError

    def runner_up(self, model: Model) -> Model | None:
        """What to keep of a result that is not the best."""
        return None

    def keep(self, models: list[int]) -> None:
        """Drop all other models from the wave."""
        raise NotImplementedError

    # For a callback and checkpoints

    def rel_error(self, results: Sequence[Model]) -> float | None:
        """The lowest so far, if it is known without more work. `results` has the best first."""
        return None

    def state(self, results: Sequence[Model]) -> dict[str, Any]:
        """All that the fit needs to go on, as nested lists and dicts of arrays and numbers."""
        raise NotImplementedError

    def resume(self, saved: dict[str, Any]) -> list[Model]:
        """Take up the wave of a `state`, of any release. Returns the results that it holds."""
        raise NotImplementedError


class Driver:
    """Any process of the `group` may have a callback, which stops them all."""

    def __init__(
        self,
        progress: bool | None = False,
        callback: Callback | None = None,
        checkpoint: Checkpoint = NO_CHECKPOINT,
        group: Group = ALONE,
    ) -> None:
        if not (callback is None or callable(callback)):
            raise TypeError(f"callback must be a function of (n_iter, rel_error), not {callback!r}")
        self._progress = False if group.rank else progress
        self._callback, self.checkpoint, self._group = callback, checkpoint, group
        self.has_checkpoint = checkpoint is not NO_CHECKPOINT
        self.has_callback, self.interrupted = group.any(callback is not None), False

    def fit(self, method: Method[Model], saved: dict[str, Any] | None = None) -> list[Model]:
        """The best result, and then any runners-up. The fit goes on from a `saved` state."""
        results, n_started = [], 0
        if saved:
            results, n_started = method.resume(saved), saved.get("begun", 1)
            saved.clear()  # or its tensors would stay to the end
        least = method.loss(results[0]) if results else 0.0
        for model in self.each(method, results, n_started):
            loss = method.loss(model) if method.n_init > 1 else 0.0  # it may take a pass
            if not results:
                results.append(model)
                least = loss
                continue
            if loss < least:
                results[0], model, least = model, results[0], loss
            if (kept := method.runner_up(model)) is not None:
                results.append(kept)
        return results

    def go_on(self, method: Method[Model], first_check: int) -> Model:
        """Run the one model that a method has taken up, with a check after so many steps."""
        method.early_check = method.n_iter + first_check
        (model,) = self.each(method, n_started=1)
        return model

    def aside(self, n_iter: int, rel_error: float) -> "Driver":
        """For a fit that may improve on one with these figures. It shares only the callback."""

        def callback(steps: int, error: float) -> bool:
            self.interrupted = self._stops(n_iter + steps, min(error, rel_error))
            return self.interrupted

        return Driver(callback=callback if self.has_callback else None)

    def each(
        self, method: Method[Model], results: Sequence[Model] = (), n_started: int = 0
    ) -> Iterator[Model]:
        """Yield every result as it ends. If `n_started` is above 0, a wave is under way."""

        def state() -> dict[str, Any]:
            return method.state(results) | {"begun": n_started}

        def after_check() -> None:
            error, earlier = method.rel_error(results), (n_started - 1) // method.wave_size
            note = method.note if error is None else f"error {error:.6g}"
            update(earlier * method.max_iter + method.n_iter, note)
            self.checkpoint.offer(state)
            if self.has_callback and error is not None and self._stops(method.n_iter, error):
                self.interrupted = True
                self.checkpoint.offer(state, now=True)

        total = ceil_div(method.n_init, method.wave_size) * method.max_iter
        with progress_bar(method.title, total, self._progress) as update:
            if n_started:
                yield from self._wave(method, after_check)
            while n_started < method.n_init and not self.interrupted:
                method.start(range(n_started, min(n_started + method.wave_size, method.n_init)))
                n_started += len(method.statuses)
                yield from self._wave(method, after_check)

    def _wave(self, method: Method[Model], after_check: Callable[[], None]) -> Iterator[Model]:
        interval = method.check_interval
        while True:
            with Graphs() as graphs:
                step = method.stepper(graphs)
                while True:
                    over = self.interrupted or method.n_iter == method.max_iter
                    running = {m: s for m, s in enumerate(method.statuses) if not s.ended}
                    if due := [m for m, status in running.items() if over or status.converged]:
                        for model in due:
                            running.pop(model).ended = True
                        yield from method.finish(due)
                    if len(running) <= (1 - method.idle_share) * len(method.statuses):
                        break
                    done = method.n_iter
                    stops = done + interval - done % interval, method.max_iter, method.early_check
                    count = min(stop for stop in stops if stop > done) - done
                    step(count)
                    method.n_iter += count
                    after_check()
                del step  # and its workspace
            if not running:
                return
            method.keep([*running])

    def _stops(self, n_iter: int, rel_error: float) -> bool:
        with self._group.sharing_errors():
            stop = self._callback is not None and bool(self._callback(n_iter, rel_error))
        return self._group.any(stop)


def warn_of_doubtful_fit(message: str) -> None:
    from sklearn.exceptions import ConvergenceWarning  # importing it takes a second

    warn(message, ConvergenceWarning)


def warn_of_no_convergence(
    method: str, max_iter: int, steps: str = "sweeps", remedy: str = "Raise max_iter or tol"
) -> None:
    warn_of_doubtful_fit(f"{method} did not converge in {max_iter} {steps}. {remedy}")
