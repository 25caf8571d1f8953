"""What a user reads, and whether its advice can be followed."""

import ast
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from checking import small_check
from graphparity.base.words import News
from graphparity.cli import progress
from graphparity.cli.main import build_parser, main
from graphparity.errors import CouldNotRun
from graphparity.results.text import render_check
from graphparity.workers.worker import Worker
from manual.commands import flags_of, plugin_flags
from spread_probes import COMMAND_LINE

ROOT = Path(__file__).parents[3]
SMALL = "tiny:llama,layers=1"


def test_a_mismatch_shows_its_worst_step_however_late_it_comes():
    (found,) = small_check('inject("attention-scale")', steps=100).checks
    assert found.tally.differing > len(found.findings)
    worst = max(max(ratios) for ratios in found.steps.ratios)
    assert float(re.search(r"the worst: .*?\((\S+) times", render_check(found), re.S)[1]) == pytest.approx(
        worst, rel=0.01
    )


def warn_and_fail():
    print(
        "kernel.cpp:3:1: error: expected ';'",
        *(f"kernel.cpp:{n}: warning: unused" for n in range(500)),
        sep="\n",
    )
    raise RuntimeError("the build failed")


def test_a_failed_build_shows_its_error_and_keeps_its_log():
    with Worker("the build", timeout=60, preload=False) as worker, pytest.raises(CouldNotRun) as failed:
        worker.call(warn_and_fail)
    assert failed.value.output.startswith("kernel.cpp:3:1: error")
    log = Path(re.search(r"all of it is in (.*)\)", failed.value.output)[1])
    assert log.read_text().count("warning") == 500
    log.unlink()


def test_a_log_gets_a_sign_of_life_and_no_line_for_each_stage(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LOG_INTERVAL", 0.2)
    with progress.show_progress(quiet=False) as show:
        for stage in ("loading", "batch", "compiling"):
            show(News(stage))
        while not (said := capsys.readouterr().err):
            time.sleep(0.05)
    assert "compiling" in said and "loading" not in said


def test_the_gate_tells_a_mode_s_failure_once(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    case = f'[[case]]\nmodel = "{SMALL}"\nprompts = ["The sea"]\nsteps = 3\nmode = '
    Path("graphparity.toml").write_text(case + """'inject("attention-scale")'""")
    main(["golden", "update", "--force", "-q"])
    capsys.readouterr()
    assert main(["gate", "-q"]) == 1
    said = capsys.readouterr().out
    assert "REGRESSED" in said and said.count("measured noise") == 1


def test_a_dump_with_no_token_ids_is_not_told_to_name_them(tmp_path, capsys):
    (dump := tmp_path / "dump.jsonl").write_text('{"text": "Hi", "logprobs": [-0.5]}')
    assert main(["score", SMALL, str(dump)]) == 2
    assert "no field holds token ids" in capsys.readouterr().err
    dump.write_text('{"ids": [4, 5], "logprobs": [-0.5]}')
    assert main(["score", SMALL, str(dump)]) == 2
    assert "name one with --tokens-field" in capsys.readouterr().err


def test_every_flag_that_a_message_names_exists():
    known = flags_of(build_parser()) | plugin_flags()
    known.add("--head")  # Ray's
    for path in (ROOT / "harness").rglob("*.py"):
        texts = (x.value for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.Constant))
        named = {flag for text in texts for flag in re.findall(r"(?<= )--[a-z][a-z-]+[a-z]\b", str(text))}
        assert named - known == set(), path


@pytest.mark.slow
def test_each_flag_that_a_pass_advises_can_be_followed_and_closes_its_gap(capsys):
    def unseen(*flags):
        assert (
            main(["check", SMALL, "-q", "--prompt-json", '["The sea is calm tonight", "def"]', *flags]) == 0
        )
        return capsys.readouterr().out.partition("cannot see: ")[2].partition("\n")[0]

    advised = re.findall(r"\(((?:--|add \+)[^)]*)\)", unseen("--mode", "graph", "--steps", "3"))
    assert len(advised) >= 5
    values = {"--sampling": "temperature=0,repetition_penalty=2"}
    for advice in set(advised) - {"--device cuda"}:
        mode, flags = ("graph" + advice[4:], []) if advice.startswith("add") else ("graph", advice.split())
        flags += [values[advice]] if advice in values else []
        assert f"({advice})" not in unseen("--mode", mode, "--steps", "12", *flags)


@pytest.mark.slow
def test_watch_checks_again_after_an_edit(tmp_path):
    (kernel := tmp_path / "kernel.py").write_text((ROOT / "examples" / "fused_norm.py").read_text())
    words = ["check", SMALL, "--mode", 'patch("kernel:install")', "--prompt-json", '["The sea"]', "--watch"]
    command = [sys.executable, "-c", COMMAND_LINE, *words]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:

        def said():
            return "".join(
                iter(lambda: "" if (x := process.stdout.readline()).startswith("Watching") else x, "")
            )

        try:
            assert said().startswith("PASS")
            kernel.write_text(kernel.read_text() + "\ninstall = install_without_weight\n")
            assert said().startswith("kernel.py changed.\n\nMISMATCH")
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130
