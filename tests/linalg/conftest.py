import pytest

from warpfit.linalg import _calls
from warpfit.ops.small_linalg import config


@pytest.fixture(autouse=True)
def _loops_take_any_batch(monkeypatch):
    monkeypatch.setattr(config, "LEAST_CPU_BATCH", 1)
    yield
    _calls._prepare.cache_clear()
