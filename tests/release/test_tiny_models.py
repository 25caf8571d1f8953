"""Users' golden files hold the numbers of these models, so neither weights nor config may ever change."""

import json
import re
from pathlib import Path

import pytest

from graphparity.case import DTYPES, Case
from graphparity_modes.models.digest import digest_weights
from graphparity_modes.models.tiny import build_tiny

FROZEN = json.loads(Path(__file__).with_name("tiny_models.json").read_text())
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", FROZEN)
def test_a_tiny_model_has_its_released_weights_in_each_dtype(name):
    cases = {dtype: Case.build(model=name, modes=["graph"], dtype=dtype) for dtype in DTYPES}
    assert {dtype: digest_weights(case).digest for dtype, case in cases.items()} == FROZEN[name]["digests"]


@pytest.mark.parametrize("name", FROZEN)
def test_a_tiny_model_has_its_released_config(name):
    """Another version of transformers may have more fields or fewer."""
    today, frozen = json.loads(build_tiny(name).config.to_json_string(use_diff=False)), FROZEN[name]["config"]
    shared = today.keys() & frozen.keys()
    assert len(shared) > 0.9 * len(frozen)
    assert {key: today[key] for key in shared} == {key: frozen[key] for key in shared}


def test_every_tiny_model_that_the_manual_names_is_frozen():
    manual = "".join(page.read_text() for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")))
    named = set(re.findall(r"tiny:([a-z0-9_]+)", manual))
    assert len(named) > 5
    assert {f"tiny:{kind}" for kind in named} <= FROZEN.keys()
