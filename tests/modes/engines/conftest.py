import contextlib

import pytest

from engine_toy import Toy, serving


@pytest.fixture
def toy():
    """Starts toy servers, and stops them afterwards."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(serving(Toy(*arguments)))
