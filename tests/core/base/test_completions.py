import math

import pytest

from graphparity.completions import Completion, trace_of
from graphparity.errors import CouldNotRun
from graphparity.trace import Path

TRUE, PLACEHOLDER = {1: -0.1, 2: -3.0}, {1: 0.0, 2: -math.inf}


def test_a_placeholder_under_speculation_does_not_hide_a_nan_elsewhere():
    assert trace_of([Completion([1, 1], [TRUE, PLACEHOLDER])], 2, True, Path()).tokens_only
    with pytest.raises(CouldNotRun, match="NaN"):
        trace_of([Completion([1, 1], [{1: -0.1, 2: math.nan}, PLACEHOLDER])], 2, True, Path())
