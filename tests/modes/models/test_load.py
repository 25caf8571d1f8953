import pytest
import torch

from graphparity import UsageError, check
from graphparity_modes.models.load import load_model
from graphparity_modes.models.tiny import build_tiny


def cut_short(folder):
    (file, *_) = sorted(folder.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-100])


def lfs_pointer(folder):
    next(folder.glob("*.safetensors")).write_text("version https://git-lfs.github.com/spec/v1\n")


def shard_missing(folder):
    next(folder.glob("*.safetensors")).unlink()


def index_cut_short(folder):
    next(folder.glob("*.index.json")).write_text('{"weight_map": {')


def pickled(folder):
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    torch.save({}, folder / "pytorch_model.bin")


def no_config(folder):
    (folder / "config.json").unlink()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        *(
            (damage, "missing, cut short or damaged")
            for damage in (cut_short, lfs_pointer, shard_missing, index_cut_short)
        ),
        (pickled, "no safetensors weights.*convert"),
        (no_config, "unknown model"),
    ],
)
def test_a_checkpoint_that_does_not_load_is_refused_with_its_own_cause(tmp_path, damage, words):
    folder = tmp_path / "safetensors-trust_remote_code"  # the name must not decide the message
    build_tiny("tiny:llama,layers=1").save_pretrained(folder, max_shard_size="100KB")
    damage(folder)
    with pytest.raises(UsageError, match=words) as raised:
        load_model(str(folder), "float32", torch.device("cpu"), trust_remote_code=False)
    assert ("convert" in str(raised.value)) == (damage is pickled)


@pytest.mark.parametrize(
    ("line", "skippable"), [("import not_installed", True), ("from os import gone", False)]
)
def test_only_a_missing_package_makes_a_models_own_code_unavailable(tmp_path, line, skippable):
    (tmp_path / "own.py").write_text(line)
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    variables = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    (result,) = check(tmp_path, "graph", trust_remote_code=True, env=variables).checks
    assert (result.verdict, result.unavailable) == ("unverified", skippable)
