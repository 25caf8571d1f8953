import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "attention_mode"
TEST = """
def test_it(parity):
    parity.check("tiny:llama", "attention+graph", prompts=["The sea", "def"], steps=3)
    parity.golden("tiny:llama", "attention", prompts=["The sea"], steps=3)
    assert parity.run("tiny:llama", 'attention(kernel="sdpa")', prompts=["a"]).verdict == "unverified"
"""


@pytest.mark.slow
def test_an_installed_third_party_mode_gets_the_cli_pytest_goldens_and_reports(tmp_path):
    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    path = os.pathsep.join(filter(None, (str(tmp_path / "site"), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": path}
    run("pip", "install", "--quiet", "--target", "site", str(EXAMPLE))
    (tmp_path / "test_mode.py").write_text(TEST)
    assert 'attention(kernel="eager")' in run("graphparity", "modes")
    assert "PASS  tiny:llama  attention+graph" in run("pytest", "test_mode.py", "--parity-update")
    assert len(list(tmp_path.glob("golden/pytest/*.json"))) == 1
