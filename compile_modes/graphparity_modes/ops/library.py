"""torch.library.opcheck, for each registered op that the candidate is or calls."""

from typing import Any

import torch

from graphparity.base.judgement import Finding
from graphparity.errors import first_line
from graphparity.ops.outcome import whole
from graphparity_modes.machine import private
from graphparity_modes.ops.arguments import Arguments
from graphparity_modes.triton_kernels.launches import intercept_launches
from graphparity_modes.triton_kernels.log import LaunchLog

_SCHEMA, _FAKE, _TRACED = "test_schema", "test_faketensor", "test_aot_dispatch_dynamic"


def opcheck(operator: Any, arguments: Arguments, comparable: bool) -> tuple[list[str], Finding | str | None]:
    """The tests that passed, and a finding or a note for the one that did not.

    The last of them compares two calls with no regard for NaN, so it needs outputs that are `comparable`.
    """
    passed: list[str] = []
    for test in (_SCHEMA, _FAKE, _TRACED) if comparable else (_SCHEMA, _FAKE):
        copy = arguments.copy()
        for tensor in copy.tensors().values():
            tensor.requires_grad_(False)  # gradients are no part of this check
        with intercept_launches(LaunchLog()):
            results = torch.library.opcheck(
                operator, copy.args, copy.kwargs, test_utils=test, raise_exception=False
            )
        error: Any = results[test]
        if not isinstance(error, BaseException):
            passed.append(test)
        elif private.lacks_fake_implementation(error):
            return passed, f"{operator} has no fake implementation, so torch.compile cannot trace it"
        elif isinstance(error, NotImplementedError):
            return passed, f"opcheck's {test} cannot run on {operator}: {first_line(error)}"
        else:
            return passed, whole("opcheck", None, f"{test} of {operator}: {first_line(error)}")
    return passed, None
