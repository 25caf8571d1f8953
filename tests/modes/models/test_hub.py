import socket

import pytest

from graphparity import check
from graphparity.base.dotted import Named
from graphparity.workers.worker import Worker


@pytest.fixture(scope="module")
def no_network():
    with socket.socket() as closed:  # bound and never listening, so it stays ours and refuses
        closed.bind(("127.0.0.1", 0))
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "no_proxy": "127.0.0.1"}


@pytest.fixture(scope="module")
def offline(no_network, tmp_path_factory):
    """The variables of a machine with no network, whose cache holds `someone/cached`."""
    from chat_models import model

    cache = tmp_path_factory.mktemp("hub")
    repository, commit = cache / "models--someone--cached", "0" * 40
    for part in model():
        part.save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return no_network | {"HF_HUB_CACHE": str(cache)}


def small_check(model, env):
    return check(
        model, "graph", prompts=[[{"role": "user", "content": "hello"}]], steps=2, atol=0.01, env=env
    )


@pytest.mark.slow
def test_with_no_network_a_cached_model_is_checked(offline):
    assert small_check("someone/cached", offline)


@pytest.mark.slow
def test_with_no_network_another_model_is_unverified(offline):
    (found,) = small_check("someone/absent", offline).checks
    assert (found.verdict, found.unavailable) == ("unverified", True)
    assert "the hub cannot be reached" in found.reasons[0]


@pytest.mark.slow
def test_with_no_network_loading_never_waits_to_retry(offline):
    with Worker("the loader", timeout=600, env=offline) as worker:
        assert worker.call(Named("chat_models:waits_while_loading"), "someone/cached") == []
