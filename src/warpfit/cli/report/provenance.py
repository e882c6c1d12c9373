"""All that is needed to repeat a run."""

import platform
import shlex
import sys
from importlib.metadata import version
from typing import Any

import torch

from warpfit import __version__
from warpfit.cli.result import FitResult


def _shown(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


def provenance_of(result: FitResult, given: dict[str, Any]) -> dict[str, Any]:
    """`given` has the command's options, by name."""
    words, seed = ["warpfit", *sys.argv[1:]], result.fields.get("seed")
    if seed is not None and "seed" in given and given["seed"] is None:
        words += ["--seed", str(seed)]
    device = str(result.fields.get("device") or "cpu")
    if device.startswith("cuda"):
        device += f", {torch.cuda.get_device_name(device)}"
    packages = {name: version(name) for name in ("torch", "numpy", "scipy", "numba")}
    versions = {"warpfit": __version__, "Python": platform.python_version(), **packages}
    options = {name: value for name, value in given.items() if value is not None and name != "seed"}
    return {
        "command": shlex.join(words),
        "options": {name.replace("_", "-"): _shown(value) for name, value in options.items()},
        "facts": {
            "seed": "none" if seed is None else seed,
            "device": device,
            "system": f"{platform.system()}, {platform.machine()}",
            "versions": ", ".join(f"{name} {number}" for name, number in versions.items()),
        },
    }
