import json
import os
from unittest import mock

from graphparity.base.words import silent
from graphparity.checks.api import make_case
from graphparity.golden.model import weights_of
from graphparity.store import shelf


def digest(model):
    return weights_of(make_case(model, "graph"), silent)


def test_a_tiny_model_has_one_digest_for_each_seed():
    assert digest("tiny:llama") == digest("tiny:llama") != digest("tiny:llama,seed=1")


def test_a_checkpoint_is_digested_by_its_shards_and_nothing_else(tmp_path):
    shards = {"first": "a.safetensors", "second": "b.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for name in shards.values():
        (tmp_path / name).write_text(name)
    before = digest(tmp_path)
    (tmp_path / "consolidated.safetensors").write_text("never loaded")
    assert digest(tmp_path) == before
    (tmp_path / "b.safetensors").write_text("retrained")
    assert not digest(tmp_path).same_as(before)


def test_weights_that_this_machine_does_not_hold_have_no_digest():
    assert digest("a server's own/name for/its model") is None


def test_a_large_file_is_hashed_once_until_it_is_written_again(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHPARITY_CACHE_MB", "1")
    monkeypatch.setenv("GRAPHPARITY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(shelf, "_CLOCK_STEP", -1)
    (file := tmp_path / "weights").write_bytes(bytes(2**24))
    first, written = shelf.file_digest(file), file.stat()
    with mock.patch("hashlib.file_digest", side_effect=AssertionError):
        assert shelf.file_digest(file) == first
    file.write_bytes(b"x" * 2**24)
    os.utime(file, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert shelf.file_digest(file) != first
