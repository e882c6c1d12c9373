import pytest
import torch

from tests.helpers import DTYPES, H100, RTX_3060, distance, normal
from warpfit.ops import kron_matmul


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [1, 50, 1200])
@pytest.mark.parametrize(
    ("given", "made", "transposed"),
    [((64, 64), (38, 38), True), ((7, 13), (50, 20), False), ((1, 3), (1, 1), True)],
)
def test_kron_matmul(given, made, transposed, count, dtype, device):
    x, bias = normal(count, *given), normal(made[0] * made[1])
    left, right = (normal(*pair, seed=i) for i, pair in enumerate(zip(made, given, strict=True)))
    expected = torch.einsum("pm,smn,qn->spq", left, x, right).flatten(1) + bias
    parts = x, *((left.T, right.T) if transposed else (left, right)), bias
    # One cell in, so that none is aligned.
    parts = [torch.cat([bias[:1], p.flatten()]).to(device, dtype)[1:].view(p.shape) for p in parts]
    found = parts[0].new_full(expected.shape, torch.nan)
    kron_matmul.prepare(count, given, made, transposed, dtype, found.device)(*parts, found)
    assert distance(found, expected) < 20 * torch.finfo(dtype).eps


@pytest.mark.parametrize("spec", [H100, RTX_3060])
def test_kron_matmul_plans_cover_the_result_within_the_gpu(spec):
    for count in (1, 20, 70, 10**7):
        for size, rank in [(1, 1), (5, 3), (64, 38), (128, 100), (129, 2)]:
            plan = kron_matmul.config.plan(count, (rank, rank), (size, size), 4, spec)
            assert plan or size > 64
            if plan:
                assert 0 <= plan.band * plan.grid[1] - size < plan.band
                assert (plan.shared <= spec.shared_memory, plan.grid[0] <= count) == (True, True)
