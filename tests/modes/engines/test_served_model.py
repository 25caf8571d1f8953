"""Whether a server's model is MODEL."""

import pytest

from graphparity_modes.engines.servers.runner import lists, was_launched_on


@pytest.mark.parametrize(
    ("model", "name", "root", "command", "same"),
    [
        ("org/Net", "org/net", None, "", True),
        ("org/Net", "prod", "org/Net", "", True),
        ("org/Net", "org/Net", "/mnt/weights", "", True),
        ("org/Net", "/models/Net/", None, "", True),
        ("org/Net", "/hub/models--org--Net/snapshots/1f", None, "", True),
        ("org/Net", "Net-Q4_K_M.gguf", None, "", True),
        ("org/Net", "them/Net-GGUF:Q8_0", None, "", True),
        ("/data/net.gguf", "net.gguf", None, "", True),
        ("org/Net", "prod", "prod", "serve --model-path=org/Net --served-model-name prod", True),
        ("org/Net", "us/prod", "us/prod", "serve org/Net --served-model-name us/prod", True),
        ("org/Net", "mine.gguf", None, "llama-server --model mine.gguf", True),
        ("org/Net", "them/Net", None, "", False),
        ("org/Net", "org/Net-Instruct", None, "", False),
        ("org/Net", "org/Net", "org/Other", "", False),
        ("org/Net", "/hub/models--them--Net/snapshots/1f", None, "", False),
        ("org/Net", "Net-Instruct-Q8_0.gguf", None, "", False),
        ("net-f16.gguf", "net-q4_0.gguf", None, "", False),
        ("org/Net", "org/Other", "org/Other", "serve org/Other --tokenizer org/Net", False),
        ("org/Net", "org/Net", "org/Other", "serve org/Other --served-model-name org/Net", False),
        ("org/Net", "org/Other", "org/Other", "start.sh org/Net", False),
    ],
)
def test_a_model_is_known_under_its_other_names_and_no_other_model_is(model, name, root, command, same):
    arguments = {"id": name, "root": root}, model, command.split()
    assert (lists(*arguments) or was_launched_on(*arguments)) is same


def test_local_folders_are_compared_by_where_they_lead(tmp_path):
    ours, theirs, link = tmp_path / "a" / "final", tmp_path / "b" / "final", tmp_path / "link"
    ours.mkdir(parents=True)
    theirs.mkdir(parents=True)
    link.symlink_to(ours)
    assert lists({"id": str(link)}, str(ours), ())
    assert not lists({"id": str(theirs)}, str(ours), ())
