import argparse
import json
import re
import subprocess
import warnings
from dataclasses import asdict
from datetime import date
from pathlib import Path

import numpy
import tensorly
import torch

import warpfit
from benchmarks import (
    analysis,
    cliffs,
    cp,
    dense,
    distances,
    files,
    incomplete,
    large,
    layers,
    linalg,
    mbp,
    measure,
    models,
    nes,
    networks,
    nmf,
    pretrained,
    programs,
    real,
    sketch,
    sparse,
    sparse_graphs,
    switching,
    tucker,
)

SUITES = (
    real,
    cp,
    sketch,
    cliffs,
    tucker,
    incomplete,
    models,
    nmf,
    analysis,
    programs,
    networks,
    mbp,
    layers,
    pretrained,
    nes,
    distances,
    switching,
    dense,
    linalg,
    sparse,
    sparse_graphs,
    large,
    files,
)


def current_commit():
    """None where git or the repository is absent."""
    command = ["git", "-C", Path(__file__).parent, "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def machine(commit):
    has_gpu = torch.cuda.is_available()
    return {
        "gpu": torch.cuda.get_device_name() if has_gpu else None,
        "bandwidth_tb_s": round(measure.bytes_per_ms() / 1e9, 3) if has_gpu else None,
        "cpu_threads": torch.get_num_threads(),
        "cuda": torch.version.cuda,
        **{m.__name__: m.__version__ for m in (warpfit, torch, numpy, tensorly)},
        "commit": commit,
        "date": str(date.today()),
    }


def line(row):
    best = min(row.peers_ms, key=row.peers_ms.get, default=None)
    cells = [
        row.workload,
        f"{row.ms:.4g}",
        ", ".join(f"{peer} {ms:.4g}" for peer, ms in row.peers_ms.items()),
        f"{row.peers_ms[best] / row.ms:.2f}×" if best else "",
        "" if row.floor_ms is None else f"{row.floor_ms:.4g}",
        "" if row.error is None else f"{row.error:.0e}",
        row.note,
    ]
    return f"| {' | '.join(cells)} |"


def main():
    workloads = {}
    for suite in SUITES:
        workloads |= (
            suite.GPU_WORKLOADS if torch.cuda.is_available() else {}
        ) | suite.CPU_WORKLOADS
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"of: {', '.join(workloads)}; or real, for all of that group",
    )
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument(
        "--commit", default=current_commit(), help="the commit to record, for a tree without git"
    )
    arguments = parser.parse_args()
    group = [name for name in workloads if name.startswith("real-")] or ["real"]
    names = [name for word in arguments.names for name in (group if word == "real" else [word])]
    if unknown := set(names) - set(workloads):
        parser.error(f"this machine cannot run {sorted(unknown)}; it can run {list(workloads)}")
    if not arguments.commit:
        print("git cannot tell this tree's commit, so none is recorded; give it with --commit")
    warnings.filterwarnings("ignore", "the .* model is degenerate")

    # One file a kind of machine. A run replaces its own rows and keeps the others.
    about = machine(arguments.commit)
    kind = re.sub(r"\W+", "-", about["gpu"] or f"cpu {about['cpu_threads']} threads").lower()
    path = arguments.output / f"{kind}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(path.read_text()) if path.exists() else {}
    print(about)
    print("| workload | ours, ms | peers, ms | best peer / ours | floor, ms | error | note |")
    print("|---" * 7 + "|")
    for name in names or workloads:
        row = workloads[name]()
        print(line(row), flush=True)
        for case, figures in row.cases.items():
            shown = (
                f"{k} {v:.5g}" if isinstance(v, float) else f"{k} {v}" for k, v in figures.items()
            )
            print(f"| {case} |{' |' * 5} {', '.join(shown)} |")
        results[name] = asdict(row) | {"machine": about}
        path.write_text(json.dumps(results, indent=1) + "\n")


main()
