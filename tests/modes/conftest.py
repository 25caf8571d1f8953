import pytest


@pytest.fixture(scope="session")
def saved_llama(tmp_path_factory):
    """A tiny Llama as a checkpoint with its tokenizer, which another runtime can load."""
    from graphparity_modes.models.hub import as_transformers
    from graphparity_modes.models.tiny import build_tiny

    folder, model = tmp_path_factory.mktemp("llama"), build_tiny("tiny:llama,layers=2")
    model.save_pretrained(folder)
    as_transformers(model.config.vocab_size).save_pretrained(folder)
    return str(folder)
