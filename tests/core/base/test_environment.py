import json
from dataclasses import replace
from pathlib import Path

import pytest

from adopted_project import case, command, configure
from checking import PROMPTS, patch
from graphparity import check
from graphparity.base.schema import from_data, to_data
from graphparity.case import Case
from graphparity.checks.api import make_case
from graphparity.checks.cases import run_case
from graphparity.config.project import read_project
from graphparity.environment import is_secret, without_secrets
from graphparity.errors import UsageError
from graphparity.mode import parse_mode
from graphparity.pytest_plugin.marker import MarkedCase

SECRET = "wJalrXUtnFEMI"
ENV = {"AWS_SECRET_ACCESS_KEY": SECRET, "FUSED": "1"}


@pytest.mark.parametrize(
    "name",
    ["AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "HF_TOKEN", "openai_api_key", "PGPASSWORD", "GITHUB_PAT"],
)
def test_a_secret_is_known_by_its_name(name):
    assert is_secret(name, SECRET)


def test_an_address_with_a_login_is_a_secret():
    assert is_secret("HTTPS_PROXY", "http://me:hunter2@proxy:3128")
    assert not is_secret("HTTPS_PROXY", "http://proxy:3128")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOKENIZERS_PARALLELISM", "false"),
        ("MAX_NUM_TOKENS", "8192"),
        ("QUANTIZE_PER_TOKEN", "1"),
        ("HF_TOKEN_PATH", "/run/token"),
        ("HF_TOKEN", None),
    ],
)
def test_a_setting_that_a_rerun_needs_is_no_secret(name, value):
    assert not is_secret(name, value)


@pytest.mark.parametrize("ranks", ["", "tp+"])
def test_a_secret_reaches_the_worker_and_no_part_of_the_result(ranks):
    result = check("tiny:llama", ranks + patch("tell_the_secret"), prompts=PROMPTS, steps=2, env=ENV)
    (found,) = result.checks
    assert "it is $AWS_SECRET_ACCESS_KEY" in found.reasons[0] and "$AWS_SECRET_ACCESS_KEY" in found.output
    assert found.rerun.startswith("env FUSED=1 graphparity check")
    assert SECRET not in json.dumps(to_data(result)) + str(result)


def test_an_engine_keeps_its_secret_and_never_spells_it():
    mode = parse_mode(spec := f"vllm(env={ENV}, reference_env={ENV})")
    assert mode.parts[0].env == ENV
    assert str(mode).count('{"AWS_SECRET_ACCESS_KEY": "$AWS_SECRET_ACCESS_KEY", "FUSED": "1"}') == 2
    assert MarkedCase(mode=spec).id() == str(mode)


def test_a_configs_secrets_are_used_and_are_in_no_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    configure(case(modes=[f"generate(use_cache=False, env={ENV})"]) + f'env = {{ HF_TOKEN = "{SECRET}" }}')
    (entry,) = read_project().entries
    assert (entry.case.env, entry.case.modes[0].parts[0].env) == ({"HF_TOKEN": SECRET}, ENV)
    ran = command(capsys)("gate", "--json", "gate.json", "--html", "gate.html", "--junit", "gate.xml")
    assert "generate" in ran.out
    assert SECRET not in ran.out + "".join(path.read_text() for path in Path().glob("gate.*"))


def test_a_stored_case_takes_its_secret_from_the_environment(monkeypatch):
    stored = from_data(Case, to_data(make_case("tiny:llama", patch("tell_the_secret"), env=ENV)), "case")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY", raising=False)
    with pytest.raises(UsageError, match=r"AWS_SECRET_ACCESS_KEY may be a secret.*export it"):
        run_case(stored)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "short")
    assert "it is short" in run_case(replace(stored, effort="quick")).checks[0].reasons[0]


def test_modes_that_differ_only_in_a_secret_are_refused_and_never_taken_for_one():
    with pytest.raises(UsageError, match="but for a secret"):
        make_case("any", ['vllm(env={"CACHE_KEY": "a"})', 'vllm(env={"CACHE_KEY": "b"})'])


@pytest.mark.parametrize(
    "name",
    [
        "HF_TOKEN_READ",
        "VLLM_API_KEY_2",
        "AUTHORIZATION",
        "AUTH_HEADER",
        "DB_PASS",
        "VLLM_API_KEYS",
        "TRITON_REDIS_PWD",
        "DB_PASSWORD_ROOT",
        "NO_ONE_LISTED_THIS",
    ],
)
def test_a_value_is_hidden_unless_it_is_known_to_be_harmless(name):
    harmless = {
        "VLLM_ATTENTION_BACKEND": "FLASH_ATTN",
        "PYTHONPATH": "build/lib",
        "FUSED": "norm",
        "GONE": None,
    }
    assert without_secrets(harmless | {name: SECRET}) == harmless | {name: f"${name}"}


def test_a_hidden_value_is_in_no_message_and_a_rerun_asks_for_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("telling.py").write_text("import os\ndef f(model): raise ValueError(os.environ['UNLISTED'])")
    result = check("tiny:llama", 'patch("telling:f")', prompts=PROMPTS, steps=2, env={"UNLISTED": SECRET})
    assert "ValueError: $UNLISTED" in str(result) and SECRET not in json.dumps(to_data(result))
    assert result.checks[0].rerun.startswith('UNLISTED="${UNLISTED?}" graphparity')
