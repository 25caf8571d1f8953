"""`check_op`, and `assert_op`, which raises unless the check passes."""

from collections.abc import Callable, Mapping
from typing import Any

from graphparity.base import registry
from graphparity.base.check import Check
from graphparity.base.result import Result
from graphparity.ops.case import OpCase

run_op_case: Callable[[OpCase], Check] = registry.OP_FLOW


def check_op(
    reference: Callable[..., Any],
    candidate: Callable[..., Any] | str,
    inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Result:
    """Call both sides on copies of the same inputs, and compare all that can be observed.

    Never raises on a mismatch: look at `.ok`. `candidate` is a callable, or a mode spec such as "compile" to
    apply to the reference. `inputs` is a tuple of arguments, or the path of saved ones. Any argument may
    be a Hypothesis strategy, and so may `inputs` as a whole.

    `options` are the fields of `OpOptions`: `device`, `reference_device`, `on_host`, `rtol`, `atol`,
    `strict`, `deterministic`, `capture`, `opcheck`, `gpu_compile`, `gradients`, `random`, `calls`,
    `examples`, `seed`, `save` and `name`; and `replay_inputs`. A wrong one raises UsageError.
    """
    return Result((run_op_case(OpCase.build(reference, candidate, inputs, kwargs, **options)),))


def assert_op(
    reference: Callable[..., Any],
    candidate: Callable[..., Any] | str,
    inputs: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Result:
    """`check_op`, raising ParityError unless the verdict is `pass`."""
    __tracebackhide__ = True
    return check_op(reference, candidate, inputs, kwargs, **options).assert_ok()
