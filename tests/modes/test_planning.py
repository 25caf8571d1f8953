from pathlib import Path

import pytest

from graphparity import check
from graphparity.cli.main import main

SIZES = Path(__file__).parents[2] / "examples" / "sizes"


def planned(capsys, size, *flags):
    code = main(["plan", str(SIZES / f"llama-{size}"), "--device-memory", "80", *flags])
    return code, capsys.readouterr().out


def test_8b_fits_one_device_with_its_twin(capsys):
    code, said = planned(capsys, "8b", "--dtype", "bfloat16")
    assert code == 0 and "15.0 GiB" in said and "on one device" in said and "each side again" in said


def test_70b_is_refused_with_the_flags_that_make_it_fit_and_they_do(capsys):
    code, said = planned(capsys, "70b", "--devices", "8", "--mode", "graph")
    assert code == 3 and "add +tp(size=4)" in said and "--dtype bfloat16" not in said
    assert planned(capsys, "70b", "--devices", "8", "--mode", "graph+tp(size=4)")[0] == 0


def test_a_check_that_cannot_fit_this_machine_is_refused_before_any_weight_is_sought(tmp_path, capsys):
    config = (SIZES / "llama-70b" / "config.json").read_text().replace("28672", "28672000")
    (tmp_path / "config.json").write_text(config)
    assert main(["check", str(tmp_path), "--mode", "graph", "-q"]) == 3
    assert f"check mini:{tmp_path}" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [["--devices", "2"], ["--device-memory", "0"], ["--mode", "generate"]])
def test_what_cannot_be_planned_is_a_usage_error(flags):
    assert main(["plan", *flags]) == 2


def test_the_oracle_s_runs_are_those_that_a_check_makes(capsys):
    heard = []
    check("tiny:llama,layers=1", "graph", dtype="bfloat16", twin=False, prompts=["a"], progress=heard.append)
    runs = {news.activity for news in heard if news.side == "the oracle" and news.activity.endswith("pass")}
    assert f"up to {len(runs)} runs" in planned(capsys, "8b", "--dtype", "bfloat16")[1]
