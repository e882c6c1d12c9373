from dataclasses import dataclass

from warpfit.ops.layout import Lines
from warpfit.runtime.device import DeviceSpec


@dataclass(frozen=True)
class Plan:
    spec: DeviceSpec
    lines: Lines
    vector: int
    unroll: int  # vectors a thread
    threads: int = 128


def plan(lines: Lines, itemsize: int, address_bits: int, spec: DeviceSpec) -> Plan:
    vector = lines.vector(itemsize, address_bits)
    return Plan(spec, lines, vector, unroll=16 // (vector * itemsize))
