"""NetCDF, through xarray, which applies its fill values, scales and calendars."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import xarray as xr

from warpfit.data.inputs.labels import coords_of, labels_of
from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.checks import choose_key, require_memory
from warpfit.io.formats import hdf5
from warpfit.io.paths import ReadOptions, parsing_as

_DEFAULT_FILL = 9.969209968386869e36  # in cells that were never written, which xarray leaves


def _with_decoded_times(found: xr.DataArray) -> xr.DataArray:
    """Times stay numbers where their calendar is not the usual one."""
    for name, values in found.coords.items():
        with suppress(ValueError, OverflowError):
            axis = xr.Dataset(coords={name: values.variable})
            found = found.assign_coords(xr.decode_cf(axis, decode_timedelta=False).coords)
    return found


def load(path: Path, options: ReadOptions, lazy: bool) -> Labelled:
    group, _, key = (options.key or "").strip("/").rpartition("/")
    with path.open("rb") as file:
        is_classic = file.read(3) == b"CDF"
        file.seek(0)
        with parsing_as("NetCDF"):
            if not is_classic:  # h5netcdf prints a traceback if it fails on these
                with h5py.File(path) as root:
                    dict(root.attrs)
            data = xr.open_dataset(
                file,
                engine="scipy" if is_classic else "h5netcdf",
                group=group or None,
                decode_times=False,
                decode_timedelta=False,
                decode_coords="all",  # or a grid's bounds would count as data
            )
        with data:
            shapes = {str(n): v.shape for n, v in data.data_vars.items() if v.dtype.kind in "biufc"}
            if not (shapes or is_classic or group):
                with h5py.File(path) as root:
                    nodes = hdf5.nodes(root).items()
                    inner = {n: v.shape for n, v in nodes if "/" in n and hasattr(v, "shape")}
                return load(path, replace(options, key=choose_key(inner, key or None)), lazy)
            found = data[choose_key(shapes, key or None)]
            require_memory(found.shape, found.dtype.itemsize)
            with parsing_as("NetCDF"):
                values, timed = found.to_numpy(), _with_decoded_times(found)
                named = *labels_of(timed, found.ndim), coords_of(timed)
    if values.dtype.kind == "f" and (unwritten := values == _DEFAULT_FILL).any():
        values = np.where(unwritten, np.nan, values)
    return Labelled(values, *named)
