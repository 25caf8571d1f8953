"""Finds the first op whose result for a token differs between two arrangements of its request."""

from dataclasses import dataclass, field
from typing import NamedTuple

from graphparity.base.judgement import Finding
from graphparity.trace import Trace


class Op(NamedTuple):
    module: str
    name: str  # empty for the module's own output
    occurrence: int  # among that module's ops of this name


class Digests(NamedTuple):
    """Of one token's share of an op."""

    width: int
    inputs: tuple[int, ...]
    output: int


@dataclass(frozen=True, eq=False)
class OpTrace(Trace):
    ops: dict[Op, dict[int, Digests]] = field(default_factory=dict)  # in running order, then by position


def first_op(ours: OpTrace, theirs: OpTrace, request: int, sides: tuple[str, str]) -> Finding | None:
    for op, positions in ours.ops.items():
        for position, own in positions.items():
            other = theirs.ops.get(op, {}).get(position)
            if other and other.width == own.width and other.output != own.output:
                module = op.module or "the model"
                if not op.name:
                    what = f"the first result that differs is {module}'s, from work that shows no op by token"
                elif len(own.inputs) == len(other.inputs) and own.inputs != other.inputs:
                    what = f"the first value that differs is an input of {op.name} in {module}"
                else:
                    what = f"the first op whose result differs is {op.name} in {module}"
                place = f"request {request}, position {position}, between {' and '.join(sides)}"
                return Finding("op", what, request, place=place, module=op.module or None)
    return None
