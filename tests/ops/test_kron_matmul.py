import pytest
import torch

from tests.helpers import DTYPES, H100, RTX_3060, distance, normal
from warpfit.ops import kron_matmul
from warpfit.ops.kron_matmul import layer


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


def tucker_layer(shape, ranks, lead, dtype, device):
    """Its parts, each one cell into its memory, and its result in float64."""
    factors = [normal(*pair, seed=i) for i, pair in enumerate(zip(shape, ranks, strict=True))]
    x, core = normal(*lead, *shape[:2], seed=4), normal(*ranks[2:], *ranks[:2], seed=5)
    bias = normal(shape[2] * shape[3], seed=6)
    mixed = torch.einsum("...ab,cdab->...cd", factors[0].T @ x @ factors[1], core)
    expected = (factors[2] @ mixed @ factors[3].T).flatten(-2) + bias
    parts = [
        torch.cat([bias[:1], p.flatten()]).to(device, dtype)[1:].view(p.shape)
        for p in (x, core, *factors, bias)
    ]
    return parts, expected, bias


@pytest.mark.also_emulated
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "ranks"),
    [
        ((20, 24, 16, 12), (8, 12, 16, 4)),
        ((7, 13, 50, 21), (5, 9, 30, 19)),
        ((1, 3, 2, 1), (1,) * 4),
    ],
)
def test_a_whole_layer_for_one_sample(shape, ranks, dtype, device):
    parts, expected, bias = tucker_layer(shape, ranks, (1, 1), dtype, device)
    run = layer.prepare((1, 1), shape, ranks, dtype, parts[0].device)
    for found, wanted in [(run(*parts), expected), (run(*parts[:-1]), expected - bias)]:
        assert found.shape == wanted.shape
        assert distance(found, wanted) < 50 * torch.finfo(dtype).eps


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_lone_samples_on_several_streams_and_in_a_graph(dtype):
    shape, ranks = (64,) * 4, (38,) * 4
    parts, expected, bias = tucker_layer(shape, ranks, (), dtype, "cuda")
    run, streams = (
        layer.prepare((), shape, ranks, dtype, parts[0].device),
        [torch.cuda.Stream() for _ in range(3)],
    )
    inputs, found = [scale * parts[0] for scale in range(1, 301)], []
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run(*parts)
    for i, x in enumerate(inputs):
        graph.replay()
        with torch.cuda.stream(streams[i % 3]):
            torch.cuda._sleep(10**7 if i < 3 else 0)  # so that launches queue up, and overlap
            found.append(run(x, *parts[1:-1]))
    torch.cuda.synchronize()
    assert distance(captured, expected) < 50 * torch.finfo(dtype).eps
    for scale, y in enumerate(found, 1):
        assert distance(y, scale * (expected - bias)) < 50 * torch.finfo(dtype).eps


@pytest.mark.parametrize("spec", [H100, RTX_3060])
def test_kron_matmul_plans_cover_the_result_within_the_gpu(spec):
    for count in (1, 20, 70, 10**7):
        for size, rank in [(1, 1), (5, 3), (64, 38), (128, 100), (129, 2)]:
            plan = kron_matmul.config.plan(count, (rank, rank), (size, size), 4, spec)
            assert plan or size > 64
            if plan:
                assert 0 <= plan.band * plan.grid[1] - size < plan.band
                assert (plan.shared <= spec.shared_memory, plan.grid[0] <= count) == (True, True)
