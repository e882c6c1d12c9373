"""What each process of a sharded workload runs, under torchrun: `-m benchmarks.sharded DEVICE`."""

import json
import sys
from functools import partial
from unittest.mock import patch

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import warpfit as wf
from benchmarks.cp import describe, planted
from benchmarks.measure import sweep_ms

RANK, SHORT, LONG = 32, 12, 72


def error_after(method, x, sweeps):
    options = {"init": "random", "max_iter": sweeps, "tol": 0, "random_state": 1}
    if method == "NMF":
        return wf.NMF(RANK, **options).fit(x).reconstruction_err_
    return (wf.cp if method == "CP" else wf.tucker)(x, RANK, **options).rel_error


def bytes_sent(fit, sweeps):
    """What this process adds to sums. Sweeps make no other exchange."""
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        fit(sweeps)
    return sum(call.args[0].nbytes for call in spy.call_args_list)


def figures(method, x, mesh):
    alone = partial(error_after, method, x)
    fit = partial(error_after, method, distribute_tensor(x, mesh, [Shard(0)]))
    return {
        "sweep": sweep_ms(fit, SHORT, LONG, 3),
        "unsharded sweep": sweep_ms(alone, SHORT, LONG, 3),
        "bytes sent": round((bytes_sent(fit, LONG) - bytes_sent(fit, SHORT)) / (LONG - SHORT)),
        "error": abs(fit(SHORT) / alone(SHORT) - 1),
    }


def main(device):
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh, cases = init_device_mesh(device, (dist.get_world_size(),)), {}
    side, lengths = (1000, (1000, 4000)) if device == "cuda" else (100, (100, 1000))
    for method in ("CP", "Tucker", "NMF"):
        for length in lengths:
            x = planted((length, side, side), RANK, device=device)
            x = x.abs_().view(-1, 10 * side) if method == "NMF" else x
            cases[f"{method} {describe(x, RANK)}"] = figures(method, x, mesh)
    if not dist.get_rank():
        print(json.dumps(cases))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
