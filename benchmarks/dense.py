"""The workloads of batched GEMM, GEMV and the rank-1 update."""

from functools import partial
from statistics import geometric_mean, mean, median
from time import perf_counter

import torch

import warpfit as wf
from benchmarks.measure import Row, bytes_per_ms, call_ms, checked, distance, kernel_ms

DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
OPERAND_BYTES = 128 << 20
# (m, n, k), and whether a and b are transposed in memory.
OBLONG = [
    *[((n, n, n), flips) for n in (7, 16, 27) for flips in ("tn", "nt", "tt")],
    *[(sizes, "nn") for sizes in [(6, 24, 6), (32, 4, 32), (32, 32, 2), (3, 1, 3), (12, 30, 20)]],
    ((24, 24, 6), "tn"),
    ((4, 4, 32), "nt"),
]
MATRICES = [
    *[(256, 256), (784, 500), (1024, 1024), (4096, 4096), (16384, 16384)],
    *[(10**6, 32), (32, 10**6), (10**5, 300)],
]


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float64))


def gemm(sizes, dtype, flips="nn", count=None):
    m, n, k = sizes
    count = count or 3 * OPERAND_BYTES // (dtype.itemsize * (m * k + k * n + m * n))
    a, b = (
        torch.randn(count, *shape[::-1], dtype=dtype, device="cuda").mT
        if flip == "t"
        else torch.randn(count, *shape, dtype=dtype, device="cuda")
        for shape, flip in zip([(m, k), (k, n)], flips, strict=True)
    )
    c, some = wf.batched_gemm(a, b), slice(count - 1 - (count - 1) // 97 * 97, None, 97)
    error = distance(c[some], widened(a[some]) @ widened(b[some]))
    return Row(
        f"{m}x{n}x{k} {flips} {str(dtype).removeprefix('torch.')}",
        kernel_ms(lambda: wf.batched_gemm(a, b)),
        {"torch.bmm": kernel_ms(lambda: torch.bmm(a, b))},
        (a.nbytes + b.nbytes + c.nbytes) / bytes_per_ms(),
        checked(error, 8 * torch.finfo(dtype).eps),
    )


def summary(name, rows):
    """Geometric means, with each row kept as a part."""
    (peer,) = rows[0].peers_ms
    shares = {row.workload: row.floor_ms / row.ms for row in rows}
    ratios = {row.workload: row.peers_ms[peer] / row.ms for row in rows}
    return Row(
        name,
        geometric_mean(row.ms for row in rows),
        {peer: geometric_mean(row.peers_ms[peer] for row in rows)},
        geometric_mean(row.floor_ms for row in rows),
        max(row.error for row in rows),
        f"bandwidth mean {mean(shares.values()):.0%}, least {min(shares.values()):.0%} "
        f"({min(shares, key=shares.get)}); least ratio {min(ratios.values()):.2f} "
        f"({min(ratios, key=ratios.get)})",
        {
            row.workload: [round(1000 * ms, 2) for ms in (row.ms, row.peers_ms[peer], row.floor_ms)]
            for row in rows
        },
    )


def squares(sizes, dtypes=DTYPES, name="the four main types"):
    rows = [gemm((n,) * 3, dtype) for dtype in dtypes for n in sizes]
    return summary(f"batched GEMM, n from {sizes[0]} to {sizes[-1]}, {name}", rows)


def oblong():
    rows = [gemm(sizes, dtype, flips) for dtype in DTYPES for sizes, flips in OBLONG]
    return summary("batched GEMM, rectangular and transposed", rows)


def papers_case(n):
    row = gemm((n,) * 3, torch.float32, count=100_000)
    row.workload = f"batched GEMM, 100,000 float32 pairs, n = {n}"
    return row


def matrix_vector(shape, dtype):
    a, y, x = (torch.randn(size, dtype=dtype, device="cuda") for size in (shape, *shape))
    wide, limit = a.double(), 20 * torch.finfo(dtype).eps
    errors = [
        distance(wf.gemv(a, x), wide @ x.double()),
        distance(wf.gemv(a, y, transpose=True), y.double() @ wide),
        distance(wf.ger(a.clone(), y, x), torch.addr(wide, y.double(), x.double())),
    ]
    jobs = [
        ("A @ x", lambda: wf.gemv(a, x), lambda: a @ x, 1),
        ("y @ A", lambda: wf.gemv(a, y, transpose=True), lambda: y @ a, 1),
        ("rank-1", lambda: wf.ger(a, y, x), lambda: a.addr_(y, x), 2),
    ]
    return [
        Row(
            f"{name} {shape[0]}x{shape[1]}",
            kernel_ms(ours),
            {"PyTorch": kernel_ms(theirs)},
            trips * a.nbytes / bytes_per_ms(),
            checked(error, limit),
        )
        for (name, ours, theirs, trips), error in zip(jobs, errors, strict=True)
    ]


def vectors(dtype):
    rows = [row for shape in MATRICES for row in matrix_vector(shape, dtype)]
    return summary(f"GEMV, transposed GEMV and rank-1, {str(dtype).removeprefix('torch.')}", rows)


def host_time():
    """The slowest of the four functions, on inputs so small that the GPU keeps up."""

    def host_ms(call):
        times = []
        for _ in range(11):
            torch.cuda.synchronize()
            began = perf_counter()
            for _ in range(200):
                call()
            times.append((perf_counter() - began) / 200 * 1000)
        return median(times)

    a, matrix, x = (torch.randn(shape, device="cuda") for shape in [(64, 4, 4), (64, 64), 64])
    flat, c = a.flatten(), a.flatten().clone()
    blas = ("n", "n", 4, 4, 4, 1.0, flat, 4, 16, flat, 4, 16, 0.0, c, 4, 16, 64)
    calls = {
        wf.batched_gemm: (a, a),
        wf.gemm_strided_batched: blas,
        wf.gemv: (matrix, x),
        wf.ger: (matrix, x, x),
    }
    ours = {
        function.__name__: host_ms(partial(function, *inputs)) for function, inputs in calls.items()
    }
    note = ", ".join(f"{name} {1000 * ms:.1f} µs" for name, ms in ours.items())
    peers = {"torch.bmm": host_ms(lambda: torch.bmm(a, a))}
    return Row("host time of one eager call", max(ours.values()), peers, note=note)


def gemm_on_cpu(sizes):
    rows = {}
    for n in sizes:
        a, b = torch.randn(2, OPERAND_BYTES // (4 * n * n), n, n)
        error = checked(
            distance(wf.batched_gemm(a, b)[::97], a[::97].double() @ b[::97].double()), 1e-6
        )
        calls = (wf.batched_gemm, torch.bmm, lambda a, b: a.numpy() @ b.numpy())
        # In rounds: a virtual machine's first use of fresh memory would slow whoever goes first.
        rounds = [[call_ms(partial(call, a, b), 1) for call in calls] for _ in range(5)]
        rows[n] = error, *map(median, zip(*rounds, strict=True))
    errors, ours, pytorch, numpy = zip(*rows.values(), strict=True)
    return Row(
        f"batched GEMM, n from {sizes[0]} to {sizes[-1]}, float32, CPU",
        geometric_mean(ours),
        {"PyTorch": geometric_mean(pytorch), "NumPy": geometric_mean(numpy)},
        error=max(errors),
        note="over the better peer: "
        + ", ".join(f"n = {n}: {min(row[2:]) / row[1]:.1f}×" for n, row in rows.items()),
    )


GPU_WORKLOADS = {
    "gemm-small": partial(squares, range(2, 17)),
    "gemm-large": partial(squares, range(17, 33)),
    "gemm-oblong": oblong,
    "gemm-half": partial(squares, (2, 3, 4, 8, 13, 16, 24, 32), [torch.float16], "float16"),
    "gemm-paper-10": partial(papers_case, 10),
    "gemm-paper-16": partial(papers_case, 16),
    "gemv": partial(vectors, torch.float32),
    "gemv-float64": partial(vectors, torch.float64),
    "host-time": host_time,
}
CPU_WORKLOADS = {
    "gemm-cpu-small": partial(gemm_on_cpu, (2, 3, 4)),
    "gemm-cpu-large": partial(gemm_on_cpu, (5, 8, 12, 16, 24, 32)),
}
