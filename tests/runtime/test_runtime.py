import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.helpers import LAYOUTS
from warpfit.data.inputs.arrays import to_tensor
from warpfit.runtime.cuda import upload
from warpfit.runtime.cuda.graph import Replay
from warpfit.runtime.memory import parse_budget, working_on
from warpfit.runtime.slabs import slabs


@pytest.mark.parametrize("limit", [1, 5, 7, 29, 1000])
def test_slabs_cover_each_cell_once_in_order(limit):
    cells = np.arange(3 * 4 * 7).reshape(3, 4, 7)
    pieces = [cells[piece].ravel() for piece in slabs(cells.shape, limit)]
    assert max(map(len, pieces)) <= limit
    assert np.array_equal(np.concatenate(pieces), cells.ravel())


@pytest.mark.parametrize(
    ("text", "count"), [("4GB", 4 * 10**9), ("1.5 MiB", 3 << 19), ("2g", 2 * 10**9), (1e3, 1000)]
)
def test_budgets(text, count):
    assert parse_budget(text) == count


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_upload_in_many_slabs(layout, monkeypatch):
    monkeypatch.setattr(upload, "_BUFFER_BYTES", 1000)
    values = np.arange(9 * 31 * 37).reshape(9, 31, 37)
    found = to_tensor(np.asarray(layout(values)), torch.float32, torch.device("cuda"))
    assert np.array_equal(found.cpu(), values)


@pytest.mark.gpu
def test_replay_runs_the_python_only_twice():
    total, calls = torch.zeros((), device="cuda"), []
    replay = Replay(lambda: calls.append(total.add_(1)), total.device, capture=True)
    for _ in range(5):
        replay()
    replay.close()
    assert (float(total), len(calls)) == (5, 2)


@pytest.mark.gpu
def test_interrupted_capture_leaves_the_gpu_usable():
    total, calls = torch.zeros((), device="cuda"), []

    def step():
        calls.append(total.add_(1))
        if len(calls) == 2:
            raise KeyboardInterrupt

    replay = Replay(step, total.device, capture=True)
    replay()
    with pytest.raises(KeyboardInterrupt):
        replay()
    assert float(total) == 1
    replay()
    replay.close()
    assert (float(total), len(calls)) == (2, 3)  # it was recorded again


@pytest.mark.gpu
def test_exhausted_gpu_is_a_memory_error():
    with pytest.raises(MemoryError, match="Tried to allocate"), working_on(torch.device("cuda", 0)):
        torch.empty(1 << 42, device="cuda")


def test_threads_still_work_after_the_main_thread_has_ended():
    code = (
        "import atexit; from warpfit.runtime.cpu.threads import share; seen = [];"
        "atexit.register(lambda: (share(seen.extend, range(5), 2), print(sorted(seen))))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[0, 1, 2, 3, 4]\n"
