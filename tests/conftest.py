import contextlib
import os
from pathlib import Path

import pytest
from hypothesis import settings

# One thread a process: tiny models gain nothing from more, and the tests run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# A kept baseline would make a result's notes depend on the tests' order. `checking.MEMO` shares references.
os.environ["GRAPHPARITY_CACHE_MB"] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports tests/gpu alone, so a GPU machine needs none of the other tests' packages."""
    beside_it = collection_path.parent == Path(__file__).parent and collection_path.name != "gpu"
    return (beside_it and config.getoption("markexpr") == "gpu") or None


@pytest.fixture
def toy():
    """Starts toy servers, and stops them afterwards."""
    from engine_toy import Toy, serving

    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(serving(Toy(*arguments)))
