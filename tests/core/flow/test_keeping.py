import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from checking import PROMPTS
from graphparity import UsageError, check
from graphparity.base.schema import to_data
from graphparity.checks.api import make_case
from graphparity.checks.cases import run_case
from graphparity.cli.main import main
from graphparity.flow.memo import Memo
from graphparity.judges.run import REUSED
from graphparity.store import shelf
from graphparity.store.baseline import kept_bytes, read_trace
from graphparity_modes.models.tiny import build_tiny
from stored_samples import SAMPLES

SHORT = {"prompts": PROMPTS, "steps": 6}
GRAPH = "graph(sizes=[4])"


@pytest.fixture(autouse=True)
def entries(tmp_path_factory, monkeypatch):
    """This test's own folder. The variable is not passed on, which would start workers anew."""
    folder = tmp_path_factory.mktemp("kept")
    monkeypatch.setattr(shelf, "_folder", lambda: folder)
    monkeypatch.delenv(shelf.SIZE_VARIABLE)
    return lambda: sorted(folder.glob("*.json.gz"))


@pytest.fixture
def checkpoint(tmp_path):
    build_tiny("tiny:llama,layers=1").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def entry(letter):
    """A real baseline, under a key of this letter."""
    return replace(read_trace(SAMPLES / "reference.json"), name=letter * 64)


def reused(model="tiny:llama,layers=1", mode=GRAPH, **options):
    (found,) = check(model, mode, **SHORT | options).checks
    assert found.tally.steps and found.reused_baseline == (REUSED in found.notes), found
    return found.reused_baseline


@pytest.mark.parametrize(("model", "dtype"), [("tiny:llama", "float32"), ("tiny:mixtral", "bfloat16")])
def test_a_result_is_the_same_with_a_kept_baseline_and_without(model, dtype):
    modes = ['inject("split-matmul")', 'patch("reach_patches:logits_rolled")']
    options = {"dtype": dtype, "twin": False, "modules": False, **SHORT}
    messages = []
    first, again = check(model, modes, **options), check(model, modes, progress=messages.append, **options)
    assert [each.verdict for each in again.checks] == ["pass", "mismatch"]
    assert not any(message.side == "the oracle" for message in messages)
    for fresh, kept in zip(first.checks, again.checks, strict=True):
        assert kept.reused_baseline and not fresh.reused_baseline
        notes = tuple(note for note in kept.notes if note != REUSED)
        assert to_data(replace(kept, seconds=fresh.seconds, notes=notes, reused_baseline=False)) == to_data(
            fresh
        )


def test_no_change_of_workload_or_settings_reuses_it():
    assert (reused(), reused(mode='inject("rows-alone")')) == (False, True)
    changes = [{"prompts": PROMPTS[::-1]}, {"steps": 5}, {"batch_size": 2}, {"top_k": 7}, {"seed": 1}]
    changes += [{"dtype": "float16", "twin": False}, {"strict_prefill": True}, {"update_weights": True}]
    assert not any(reused(**change) for change in changes)


def test_other_threads_do_not_reuse_it(monkeypatch):
    reused()
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert not reused()


def test_other_weights_or_another_config_do_not_reuse_it_even_where_the_tried_batch_is_the_same(checkpoint):
    assert (reused(checkpoint), reused(checkpoint)) == (False, True)
    model = build_tiny("tiny:llama,layers=1")
    with torch.no_grad():
        model.get_input_embeddings().weight[260] += 1
    model.save_pretrained(checkpoint)
    assert not reused(checkpoint)
    config = json.loads((checkpoint / "config.json").read_text())
    (checkpoint / "config.json").write_text(json.dumps(config | {"attention_dropout": 0.5}))
    assert not reused(checkpoint)


def test_another_version_of_any_package_does_not_reuse_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kernels-1.0.dist-info").mkdir()
    assert (reused(), reused()) == (False, True)
    (tmp_path / "kernels-1.0.dist-info").rename("kernels-1.1.dist-info")
    assert not reused()


def test_an_edit_to_an_installed_file_does_not_reuse_it(tmp_path, monkeypatch):
    from graphparity_modes.models.digest import fingerprint

    (tmp_path / "site-packages").mkdir()
    (source := tmp_path / "site-packages" / "attention.py").write_text("scale = 1\n")
    monkeypatch.setitem(sys.modules, "attention", SimpleNamespace(__file__=str(source)))
    case = make_case("tiny:llama,layers=1", GRAPH, cache=True)
    before = fingerprint(case)
    source.write_text("scale = 2\n")
    assert fingerprint(case) != before


def test_another_processor_does_not_reuse_it(monkeypatch):
    from graphparity_modes.models import digest as fingerprint

    case = make_case("tiny:llama,layers=1", GRAPH, cache=True)
    before = fingerprint.fingerprint(case)["processor"]
    monkeypatch.setattr(fingerprint, "read_source", lambda path: b"model name : an abacus")
    assert fingerprint.fingerprint(case)["processor"] != before


def test_a_model_with_its_own_code_is_kept_only_on_request_and_until_that_code_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = tmp_path / "kept_model.py"
    source.write_text(
        "import os\nfrom graphparity_modes.models.tiny import build_tiny\n\n\ndef build():\n"
        "    model = build_tiny('tiny:llama,layers=1')\n"
        "    model.model.norm.variance_epsilon += os.path.exists('drifted')\n"
        "    return model\n"
    )
    own = "kept_model:build"
    assert [reused(own), reused(own), reused(own, cache=True), reused(own, cache=True)] == [False] * 3 + [
        True
    ]
    (tmp_path / "drifted").touch()  # which no key can know of, so only the tried batch shows it
    assert (reused(own, cache=True), reused(own, cache=True)) == (False, True)
    source.write_text(source.read_text() + "# edited\n")
    assert not reused(own, cache=True)


def test_an_engine_is_kept_only_on_request():
    options = {"mode": "generate()", "reference": "generate(use_cache=False)"}
    assert [reused(**options, cache=cache) for cache in (None, None, True, True)] == [False] * 3 + [True]


def test_no_cache_keeps_and_reuses_nothing(entries, capsys):
    command = ["check", "tiny:llama,layers=1", "--mode", GRAPH, "--prompt-json", '["The sea"]', "-q"]
    assert main([*command, "--no-cache"]) == 0 and not entries()
    assert [main(command), main([*command, "--no-cache"])] == [0, 0] and REUSED not in capsys.readouterr().out
    assert main(command) == 0 and REUSED in capsys.readouterr().out


@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: data[:300] + bytes([data[300] ^ 255]) + data[301:]]
)
def test_a_damaged_entry_costs_only_time(damage, entries):
    reused()
    for path in entries():
        path.write_bytes(damage(path.read_bytes()))
    assert (reused(), reused()) == (False, True)


def test_an_entry_under_another_s_name_is_not_taken(entries):
    shelf.put(entry("a"))
    shutil.copy(entries()[0], entries()[0].with_name(f"{'b' * 64}.json.gz"))
    assert (shelf.take("a" * 64).name, shelf.take("b" * 64)) == ("a" * 64, None)


def test_a_folder_that_cannot_be_written_or_a_full_disk_costs_only_time(tmp_path, monkeypatch, entries):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", full)
        assert not reused() and not entries()
    (tmp_path / "file").touch()
    monkeypatch.setattr(shelf, "_folder", lambda: tmp_path / "file" / "inside")
    assert not reused()


def test_two_writers_at_once_leave_a_whole_entry():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: reused(), range(2)))
    assert reused()


def test_the_least_used_entries_go_when_it_is_full(entries, monkeypatch):
    monkeypatch.setenv(shelf.SIZE_VARIABLE, "1")
    bulk = {"bulk": os.urandom(350_000).hex()}
    assert 2**20 / 3 < len(kept_bytes(replace(entry("a"), provenance=bulk))) < 2**20 / 2
    for at, name in enumerate("abc"):
        shelf.put(replace(entry(name), provenance=bulk))
        os.utime(entries()[-1], (at, at))
        shelf.take("a" * 64)
    assert [path.name[0] for path in entries()] == ["a", "c"]
    monkeypatch.setenv(shelf.SIZE_VARIABLE, "lots")
    with pytest.raises(UsageError, match="whole number of megabytes"):
        reused()


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms have other folders")
def test_by_default_it_is_in_the_platform_s_cache_folder(monkeypatch, tmp_path):
    monkeypatch.undo()
    monkeypatch.delenv(shelf.SIZE_VARIABLE)
    monkeypatch.delenv(shelf.FOLDER_VARIABLE, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shelf.put(entry("a"))
    assert len(list((tmp_path / "graphparity").rglob("*.json.gz"))) == 1


def test_nothing_is_kept_beside_a_plugin_that_torch_loads_by_itself(tmp_path, monkeypatch, entries):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plug-1.dist-info").mkdir()
    (tmp_path / "plug-1.dist-info/entry_points.txt").write_text("[torch.backends]\nplug = os:getcwd\n")
    assert (reused(), entries()) == (False, [])


def test_a_memo_does_not_outlive_the_weights_that_were_saved_over(checkpoint):
    case, memo = make_case(checkpoint, GRAPH, prompts=[[5, 6, 7]], steps=3), Memo()
    run_case(case, memo=memo).assert_ok()
    build_tiny("tiny:llama,layers=1,seed=1").save_pretrained(checkpoint)
    run_case(case, memo=memo).assert_ok()
