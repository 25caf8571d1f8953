import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_copy_runs_the_main_job_from_another_directory(source, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    requirement = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    python = tmp_path / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, cwd=tmp_path)
    # torch is borrowed from this environment. Its own path files are not read, so the checkout stays unseen.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert run(python, "-c", "import graphparity as g; print(g.__file__)", cwd=tmp_path).startswith(
        str(packages)
    )
    job = [
        "check",
        "--mode=compile",
        "--mode=graph",
        "--steps=6",
        '--prompt-json=["The sea", "def", "Seven"]',
    ]
    assert "PASS: 2 pass" in run(python.with_name("graphparity"), *job, cwd=tmp_path)
