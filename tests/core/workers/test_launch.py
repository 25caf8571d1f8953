import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from graphparity import check
from graphparity.base import registry
from graphparity.base.dotted import Named
from graphparity.workers.worker import Worker

PATCH = "def f(m):\n    m.model.norm.register_forward_hook(lambda m, a, o: o * {})\n"


def test_a_case_s_pythonpath_replaces_ours(tmp_path, monkeypatch):
    for folder, scale in (("installed", 1.0), ("build", 1.05)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "built_kernel.py").write_text(PATCH.format(scale))
    monkeypatch.syspath_prepend(tmp_path / "installed")
    monkeypatch.chdir(tmp_path)
    options = {"prompts": ["The sea"], "steps": 2, "env": {"PYTHONPATH": "build"}}
    (found,) = check("tiny:llama,layers=1", 'patch("built_kernel:f")', **options).checks
    assert found.verdict == "mismatch" and found.rerun.startswith("env PYTHONPATH=build ")


def test_a_module_that_was_edited_after_it_was_preloaded_is_loaded_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "PRELOAD", ("preloaded_plugin",))
    for value in (1, 22):
        (tmp_path / "preloaded_plugin.py").write_text(f"def value(): return {value}")
        with Worker("it", timeout=60) as worker:
            assert worker.call(Named("preloaded_plugin:value")) == value


def test_a_scratch_folder_goes_even_if_its_process_is_killed(tmp_path):
    program = (
        "from graphparity.base.files import scratch_folder\n"
        "with scratch_folder() as folder: (folder / 'inputs').touch(); print(folder, flush=True); input()"
    )
    env, pipe = os.environ | {"TMPDIR": str(tmp_path)}, subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=pipe, stdout=pipe, env=env, text=True
    ) as process:
        folder = Path(process.stdout.readline().strip())
        assert (folder / "inputs").exists()
        process.send_signal(signal.SIGTERM)
    deadline = time.monotonic() + 30
    while folder.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not folder.exists()


def test_a_second_check_sees_an_edit_to_a_preloaded_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "PRELOAD", (*registry.PRELOAD, "edited_kernel"))
    for scale, verdict in (("1.0", "pass"), ("1.05", "mismatch")):
        (tmp_path / "edited_kernel.py").write_text(PATCH.format(scale))
        mode = 'patch("edited_kernel:f")'
        assert check("tiny:llama,layers=1", mode, prompts=["The sea"], steps=2).verdict == verdict
