"""Reading a long table, beside pandas. Each figure of memory comes from a fresh process."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import warpfit as wf
from benchmarks.measure import Row, call_ms, checked

MODES = ["gene", "donor", "time"]


def write(path, genes, missing=0.0, **form):
    """A thousand rows for each gene, with all 17 digits."""
    labels = [f"gene{i}" for i in range(genes)], [f"donor{i}" for i in range(100)], range(0, 20, 2)
    index, rng = pd.MultiIndex.from_product(labels, names=MODES), np.random.default_rng(0)
    values = np.where(rng.random(len(index)) < missing, np.nan, 100 * rng.random(len(index)))
    pd.Series(values, index, name="expr").to_csv(path, na_rep="NA", **form)
    return values


def ours(path, form):
    return wf.read(path, modes=MODES, value="expr")


def pandas(path, form):
    """The quicker of the two ways to pivot."""
    return pd.read_csv(path, **form).pivot(index=MODES[:2], columns=MODES[2], values="expr")


def _peak_mb():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-3


def _growth_mb(read, small, path, form):
    read(small, form)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = _peak_mb()
    read(path, form)
    return _peak_mb() - before


def growth_mb(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_growth_mb, *arguments).result()


def long_table():
    cases = {}
    with TemporaryDirectory() as folder:
        small, path = Path(folder, "small.csv"), Path(folder, "long.csv")
        for name, genes, missing, form in [
            ("10⁶ rows", 1000, 0, {}),
            ("10⁶ rows, decimal commas, 10 % NA", 1000, 0.1, {"sep": ";", "decimal": ","}),
            ("10⁷ rows", 10_000, 0, {}),
        ]:
            write(small, 1, **form)
            values = write(path, genes, missing, **form)
            checked(float(not np.array_equal(ours(path, form).values.ravel(), values, True)), 0)
            cases[name] = {}
            for prefix, read in [("", ours), ("pandas ", pandas)]:
                cases[name][f"{prefix}ms"] = call_ms(partial(read, path, form))
                cases[name][f"{prefix}MB"] = growth_mb(read, small, path, form)
    first = cases["10⁶ rows"]
    peers = {f"pandas {pd.__version__}": first["pandas ms"]}
    return Row("wf.read of a long table, 10⁶ rows", first["ms"], peers, cases=cases)


GPU_WORKLOADS, CPU_WORKLOADS = {}, {"read-table": long_table}
