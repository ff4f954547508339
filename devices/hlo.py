"""Finds work on whole arrays, and counts launches, in optimised HLO. It needs only Python."""

import collections
import math
import re
from collections.abc import Iterator

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) [^\n]*\{\n(.*?)^\}", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?%?[\w.\-]+ = (\(.*?\)|\S+) ([\w\-]+)\((.*)$", re.MULTILINE
)
_CALLEE = re.compile(r"(?:body|condition|calls|to_apply|\w+_computation)=%?([\w.\-]+)")
_BRANCHES = re.compile(r"branch_computations=\{([^}]*)\}")

_CONTROL_FLOW = {"while", "call", "conditional"}
_NO_WORK = {"parameter", "tuple", "get-tuple-element", "bitcast", "opt-barrier", *_CONTROL_FLOW}
_NO_WORK |= {"custom-call-update"}  # It lists its operands. Its result is judged at its "-done".
_IN_PLACE = {"scatter", "dynamic-update-slice"}
_TRANSFERS = {"copy-start", "copy-done", "slice-start", "slice-done"}

STAGING = "staging"
"""A TPU's compiler moves an array, as it is, to on-chip memory and back if it fits there."""


def whole_array_work(hlo: str, length: int, size: int = 0) -> list[str]:
    """Lists what produces a large array, other than by writing in place.

    That takes in copies, changes of layout or type, and a TPU's splitting of 64-bit arrays. A
    loop that sorts is left out: it runs only when ranks are due, and is meant to visit all slots.

    Args:
      hlo: The text of a module.
      length: An array is large if it has an axis this long,
      size: or this many elements. It defaults to `length`, and must exceed those of a batch.
    """
    bodies = {name: body for _, name, body in _COMPUTATION.findall(hlo)}
    (entry,) = (name for is_entry, name, _ in _COMPUTATION.findall(hlo) if is_entry)

    def uses(name: str, opcodes: set[str]) -> bool:
        return any(
            opcode in opcodes or (opcode == "fusion" and uses(_callees(rest)[0], opcodes))
            for _, opcode, rest in _INSTRUCTION.findall(bodies[name])
        )

    def is_large(shape: str) -> bool:
        arrays = [list(map(int, axes.split(","))) for axes in re.findall(r"\w\[([\d,]+)\]", shape)]
        return any(max(axes) >= length or math.prod(axes) >= (size or length) for axes in arrays)

    def visit(name: str) -> Iterator[str]:
        for shape, opcode, rest in _INSTRUCTION.findall(bodies[name]):
            callees = _callees(rest)
            if opcode in _CONTROL_FLOW and not any(uses(callee, {"sort"}) for callee in callees):
                for callee in callees:
                    yield from visit(callee)
            in_place = opcode in _IN_PLACE or (opcode == "fusion" and uses(callees[0], _IN_PLACE))
            if opcode not in _NO_WORK and not in_place and is_large(shape):
                staged = opcode in _TRANSFERS or '"ConcatBitcast"' in rest
                yield f"{STAGING if staged else opcode} {shape}"

    return list(visit(entry))


def launches(hlo: str) -> tuple[int, int]:
    """Returns the kernels that a GPU launches for one call, and the times it waits for the host.

    The host waits to read the condition of a branch, or of a loop whose length XLA does not know.
    What such a branch or loop goes on to launch is not counted.
    """
    bodies = {name: body for _, name, body in _COMPUTATION.findall(hlo)}
    (entry,) = (name for is_entry, name, _ in _COMPUTATION.findall(hlo) if is_entry)

    def events(name: str) -> Iterator[str]:
        for _, opcode, rest in _INSTRUCTION.findall(bodies[name]):
            roles = dict(re.findall(r"(body|condition|to_apply)=%?([\w.\-]+)", rest))
            if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', rest):
                yield from list(events(roles["body"])) * int(known[1])
            elif opcode == "call":
                yield from events(roles["to_apply"])
            elif opcode in _CONTROL_FLOW:
                yield from ["wait", *(events(roles["condition"]) if opcode == "while" else ())]
            elif opcode not in _NO_WORK | {"constant"} and not opcode.endswith("-done"):
                yield "launch"

    counts = collections.Counter(events(entry))
    return counts["launch"], counts["wait"]


def _callees(attributes: str) -> list[str]:
    branches = "".join(_BRANCHES.findall(attributes))
    return _CALLEE.findall(attributes) + re.findall(r"[\w.\-]+", branches)
