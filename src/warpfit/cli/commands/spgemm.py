from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

from typer import Argument, Option

import warpfit as wf
from warpfit.cli import options


def _matrix(path: Path, encoding: str) -> Any:
    import numpy as np
    import scipy.sparse

    from warpfit.data.inputs.checks import as_matrix
    from warpfit.io.arrays import read_labelled
    from warpfit.io.paths import ReadOptions

    found = read_labelled([path], ReadOptions(encoding=encoding)).values
    if scipy.sparse.issparse(found):
        return found
    dense = np.asarray(as_matrix(found, str(path)))
    # SciPy has no sparse float16, and takes only the native byte order.
    dtype = "float32" if dense.dtype.name == "float16" else dense.dtype.name
    return scipy.sparse.csr_array(dense.astype(dtype, copy=False))


def spgemm(
    a: Annotated[Path, Argument(help="A .mtx, .mtx.gz, .npz or .npy file.", metavar="A")],
    output: Annotated[
        Path, Option("--output", "-o", help="A .npz, .mtx or .mtx.gz file to write.")
    ],
    b: Annotated[Path | None, Argument(help="The same; A if left out.", metavar="[B]")] = None,
    mask: Annotated[
        Path | None, Option(help="A file like A. Keep only the places that it stores.")
    ] = None,
    top_k: Annotated[
        int | None, Option(help="Keep the largest so many of each row.", min=1)
    ] = None,
    threshold: Annotated[float | None, Option(help="Keep the values greater than this.")] = None,
    dtype: Annotated[
        str | None, Option(help="float32, float64, complex64, complex128, int64 or bool.")
    ] = None,
    device: options.Device = "auto",
    max_memory: Annotated[str | None, Option(help="The most workspace, such as 1GB.")] = None,
    encoding: options.Encoding = "utf-8",
    quiet: options.Quiet = False,
) -> None:
    """Multiply the sparse matrices in A and B, or square A."""
    from warpfit.data.storage.files import replacing, try_destination
    from warpfit.io.arrays import sparse_writer
    from warpfit.runtime.device import choose_device

    try_destination(output, a, b or a, mask or a)  # before the product, so that no work is lost
    write, chosen = sparse_writer(output), choose_device(device)
    multiply = wf.spgemm  # imported now, so that it is not timed
    left = _matrix(a, encoding)
    right = left if b is None else _matrix(b, encoding)
    places = None if mask is None else left if mask == a else _matrix(mask, encoding)
    kept: dict[str, Any] = {"mask": places, "top_k": top_k, "threshold": threshold}
    began = perf_counter()
    product = multiply(left, right, **kept, dtype=dtype, device=chosen, max_memory=max_memory)
    seconds = perf_counter() - began
    with replacing(output) as file:
        write(file, product)
    if not quiet:
        rows, columns = product.shape
        print(f"a {rows} x {columns} product with {product.nnz:,} entries of {product.dtype}")
        print(f"multiplied on {chosen} in {seconds:.2f} s")
        print(f"wrote {output}")
