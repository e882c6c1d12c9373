"""Test data, and float64 references that share no code with warpfit."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import warpfit as wf
from warpfit.data.storage import container
from warpfit.runtime import device as devices
from warpfit.runtime.device import DeviceSpec, Platform

THOROUGH = bool(os.environ.get("THOROUGH"))  # as in CI: the same checks with more processes
ALL_GPUS = bool(os.environ.get("ALL_GPUS"))  # as in `make kernels`: builds for more of them
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

H100 = DeviceSpec(capability=90, multiprocessors=132, shared_memory=232448)
A100 = DeviceSpec(capability=80, multiprocessors=108, shared_memory=166912)
B200 = DeviceSpec(capability=100, multiprocessors=148, shared_memory=232448)
RTX_3060 = DeviceSpec(capability=86, multiprocessors=28, shared_memory=101376)
RTX_5070 = DeviceSpec(capability=120, multiprocessors=48, shared_memory=101376)

DTYPES = [torch.float32, torch.float64]
TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-14}


def pretending(spec):
    """Meanwhile, ops take every device for this GPU."""
    return patch.object(devices, "platform_of", lambda device: Platform(spec, obstacle=""))


@contextmanager
def without_small_fits():
    """Meanwhile, the CPU takes a GPU's path through the solvers, and not one compiled loop."""
    with (
        patch("warpfit.solvers.als.compiled.applies", lambda *_: False),
        patch("warpfit.solvers.tucker.compiled.applies", lambda *_: False),
        patch("warpfit.solvers.nmf.compiled.steps_for", lambda *_: None),
    ):
        yield


def python(code, folder, **variables):
    command, env = [sys.executable, "-c", code], os.environ | variables
    ran = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    return ran


def wide(x):
    """Any array as float64, or complex128, NumPy."""
    if isinstance(x, torch.Tensor):
        x = x.to(torch.promote_types(x.dtype, torch.float64)).numpy(force=True)
    return np.asarray(x, np.result_type(np.asarray(x), np.float64))


def distance(found, expected):
    found, expected = wide(found), wide(expected)
    assert found.shape == expected.shape
    scale = np.abs(expected).max()
    return np.linalg.norm((found - expected) / scale) / np.linalg.norm(expected / scale)


def normal(*shape, dtype=torch.float64, device="cpu", seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return torch.from_numpy(values).to(device, dtype)


def dense(weights, factors):
    terms = [part for mode, f in enumerate(factors) for part in (wide(f), [mode, 50])]
    return np.einsum(wide(weights), [50], *terms, list(range(len(factors))), optimize=True)


def true_error(x, model):
    return distance(dense(*model), x)


def einsum_mttkrp(x, factors, mode):
    terms = [part for m, f in enumerate(factors) if m != mode for part in (wide(f), [m, 50])]
    return np.einsum(wide(x), list(range(x.ndim)), *terms, [mode, 50], optimize=True)


def low_rank(shape=(10, 11, 12), rank=3, *, noise=0.0, seed=0, draw="random"):
    rng = np.random.default_rng(seed)
    x = dense(np.ones(rank), [getattr(rng, draw)((size, rank)) for size in shape])
    return x + noise * np.sqrt(np.mean(x**2)) * rng.standard_normal(shape)


def _read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


# The same values, stored in ways that break careless code.
LAYOUTS = {
    "read-only": _read_only,
    "Fortran": np.asfortranarray,
    "permuted": lambda x: np.moveaxis(np.moveaxis(x, 1, 0).copy(), 0, 1),
    "sliced": lambda x: x.repeat(2, -1)[..., ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "unmasked": np.ma.array,
    "lists": np.ndarray.tolist,
}


def scattered(shape, dtype, device, rng, plain=False):
    """Random values in a view with random padding, axis order and address, amid NaN."""
    values = rng.standard_normal(shape) + (
        1j * rng.standard_normal(shape) if dtype.is_complex else 0
    )
    values = torch.from_numpy(values).to(device, dtype)
    if plain:
        return values
    order = [*range(len(shape))]
    if rng.random() < 0.5:
        order = (
            rng.permutation(order).tolist() if rng.random() < 0.3 else order[:-2] + order[:-3:-1]
        )
    strides, extent = [0] * len(shape), int(rng.choice([1, 2], p=[0.9, 0.1]))
    for axis in reversed(order):
        strides[axis] = extent
        extent = extent * shape[axis] + int(rng.choice([0, 1, 4], p=[0.7, 0.15, 0.15]))
    offset = int(rng.choice([0, 1, 2], p=[0.7, 0.15, 0.15]))
    buffer = torch.full((offset + extent,), torch.nan, dtype=dtype, device=device)
    return buffer.as_strided(shape, strides, offset).copy_(values)


def blobs(count, features=5, classes=3, spread=1.0, seed=0):
    """Samples around a centre for each class, and their classes."""
    rng = np.random.default_rng(seed)
    centres, y = rng.standard_normal((classes, features)), rng.permutation(count) % classes
    return centres[y] + spread * rng.standard_normal((count, features)), y


def saved_model(kind, folder, name=None):
    """The estimator of format 1, once it is seen that damaged copies of it are refused."""
    path = Path(__file__).with_name("saved") / f"{name or kind.lower()}-format-1.safetensors"
    _, arrays, details = container.read(path)
    for damaged in ({}, {name: array[1:] for name, array in arrays.items()}):
        container.write(folder / "damaged", kind, damaged, details)
        with pytest.raises(ValueError, match="is damaged"):
            wf.load(folder / "damaged")
    return wf.load(path)


def dense_model(model):
    """The tensor of a CP or a Tucker model."""
    scales, factors = model
    if scales.ndim == 1:
        return dense(scales, factors)
    result = wide(scales)
    for factor in factors:
        result = np.tensordot(result, wide(factor), (0, 1))
    return result
