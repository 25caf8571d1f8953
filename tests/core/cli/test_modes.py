from graphparity.base import registry
from graphparity.cli.main import main


def test_a_broken_third_party_mode_is_named_and_hides_no_other(tmp_path, monkeypatch, capsys):
    (tmp_path / "broken_mode.py").write_text("raise RuntimeError('no driver')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "known_parts", lambda: {"broken": "broken_mode:Broken", **registry.PARTS})
    assert main(["modes"]) == 0
    printed = capsys.readouterr().out
    assert "it cannot be loaded: RuntimeError: no driver" in printed and "graph(sizes=" in printed


def test_a_third_party_mode_without_a_stage_is_told_so(monkeypatch, capsys):
    monkeypatch.setattr(registry, "known_parts", lambda: {"bare": "graphparity.mode:Part"})
    assert main(["check", "--mode", "bare"]) == 2
    assert "must set name = 'bare' and a stage" in capsys.readouterr().err
