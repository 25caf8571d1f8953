"""The product on a simulated accelerator. `commands.py` with no name runs every command."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
LITTLE_MEMORY, NO_FLOAT64 = {"SIM_BYTES": "3800000"}, {"SIM_NO_FLOAT64": "1"}
ROUNDING = pytest.approx(0, abs=1e-4)  # against the whole model on the CPU, whose attention differs
# The others need Inductor, Triton or CUDA's own switches.
NEUTRAL = (
    "eager_attention or convolution or speculation or python_value or on_the_host_during or copies_to_or_from"
)
NEUTRAL += " or sampler_on_the_device or as_its_reference_does_is_not_blamed"


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    path = (
        tmp_path_factory.getbasetemp().parent
        / f"sim-{os.environ.get('PYTEST_XDIST_TESTRUNUID', os.getpid())}.so"
    )
    with FileLock(f"{path}.lock"):
        if not path.exists():
            subprocess.run(["bash", HERE / "build", path, sys.executable], check=True)
    return path


@pytest.fixture
def run(library, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    def run(*words, cwd=tmp_path, **variables):
        paths = [HERE, ROOT / "examples" / "own_model", *filter(None, [os.environ.get("PYTHONPATH")])]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        own = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "SIM_LIBRARY": str(library), **variables}
        done = subprocess.run(
            [sys.executable, *words], cwd=cwd, env=inherited | own, capture_output=True, text=True
        )
        assert done.returncode == 0 and "BAD" not in done.stdout, done.stdout + done.stderr[-3000:]
        return done.stdout

    return run


@pytest.mark.parametrize(
    "variables", [{}, pytest.param(NO_FLOAT64, marks=pytest.mark.long)], ids=["float64", "no float64"]
)
def test_every_op_check_has_its_verdict(run, variables):
    assert run(HERE / "ops.py", **variables).count("ok ") > 30


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        (
            {},
            "second-device bf16-wrong moe-graph recurrent generate int8 own-model score engine-oracle",
        ),
        pytest.param(NO_FLOAT64, "f32-modules score invariance-exact penalties-bf16", marks=pytest.mark.long),
        ({"SIM_BYTES": "700000"}, "spread-small spread-graph"),
    ],
    ids=["two devices", "no float64", "little memory"],
)
def test_each_kind_of_command_has_its_exit_code(run, variables, names):
    assert run(HERE / "commands.py", *names.split(), **variables).count("ok ") == len(names.split())


def test_weights_stay_where_they_lie_and_logits_on_their_device(run):
    found = json.loads(run(HERE / "sizes.py", **LITTLE_MEMORY))
    assert found["two devices"] == {"places": ["sim:1"], "copies": [], "error": ROUNDING}
    assert found["the second is busy"] == {"places": ["cpu"], "copies": [1], "error": ROUNDING}
    assert found["bytes a token"] <= 1000


@pytest.mark.long
def test_the_gpu_suite_s_device_neutral_tests_pass(run):
    said = run("-m", "pytest", "-m", "gpu", "-q", "-k", NEUTRAL, cwd=ROOT, REHEARSE_GPU_TESTS="sim")
    assert "8 passed" in said
