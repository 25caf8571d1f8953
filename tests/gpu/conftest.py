"""Model checks spend their time starting workers and compiling, so they all run side by side, beforehand."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu.suite import ROOT

_MOST_AT_ONCE = 8


@pytest.fixture(scope="package", autouse=True)
def _examples():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples" / "kernels")
        yield


@pytest.fixture(scope="package")
def finished_jobs(request, _examples):
    """Of every selected test that will run. They have ended before any test patches this process."""
    items = [item for item in request.session.items if "finished_jobs" in item.fixturenames]
    running = [item for item in items if not any(mark.args[0] for mark in item.iter_markers("skipif"))]
    with ThreadPoolExecutor(min(_MOST_AT_ONCE, max(1, os.cpu_count() // 2))) as pool:
        return {job: pool.submit(job) for job in (item.callspec.params["outcome"] for item in running)}


@pytest.fixture
def outcome(request, finished_jobs):
    return finished_jobs[request.param].result()
