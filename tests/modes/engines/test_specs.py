"""What the engines' specs take and refuse, before anything runs."""

import re
import shlex
import subprocess
import sys

import pytest

from graphparity import UsageError, check
from graphparity.checks.api import make_case
from graphparity.errors import Unavailable
from graphparity.mode import parse_mode
from graphparity.results.rerun import rerun_command


@pytest.mark.parametrize(
    "spec",
    [
        'vllm(compilation_config={"mode": 3}, max_model_len=256, env={"A": None}, force=False)',
        'server(launch=["vllm","serve","{model}"], dialect="vllm", waive_evidence=True)',
        'llamacpp(gguf="m.gguf", args="-fa on")',
        'generate(cache_implementation="static", compile_config={"backend": "eager"})',
    ],
)
def test_a_canonical_spec_reads_back_as_itself(spec):
    assert parse_mode(str(parse_mode(spec))) == parse_mode(spec)
    assert sorted(str(parse_mode(spec))) == sorted(spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("server", "either url"),
        ('server(url="http://127.0.0.1:1", launch="x")', "either url"),
        ('server("127.0.0.1:8000")', "must be an address"),
        ('server("http://127.0.0.1:port")', "must be an address"),
        ('server("http://me:hunter2@127.0.0.1:1")', "remove its password"),
        ('server("http://127.0.0.1:1", env={"A": "1"})', "cannot reach a server that is running"),
        ('server("http://127.0.0.1:1", api_key_env="sk-hunter2")', "the name of a variable"),
        ('server("http://127.0.0.1:1", dialect="vlm")', "did you mean 'vllm'"),
        ('server(launch="vllm serve m --api_key=hunter2")', "name it in api_key_env"),
        ('server(launch="vllm serve m --port 8000")', "is given a free port"),
        ('server(launch="A=1 vllm serve m")', "runs no shell"),
        ('server(launch="vllm \'serve")', "cannot be split"),
        ('server(launch="x", startup=0)', "above 0"),
        ('vllm(env={"HF_TOKEN": "hunter2"}', "cannot parse"),
        ('vllm(env=["HF_TOKEN=hunter2"])', "must be a table"),
        ('vllm(hf_token="hunter2")', "export HF_TOKEN"),
        ('vllm(env={"A=B": "1"})', "cannot be a variable"),
        ('vllm(model="m")', "give it as MODEL"),
        ('vllm("m")', "unnamed arguments"),
        ('vllm(logprobs_mode="raw_logits")', "only raw log-probabilities"),
        ("vllm+compile", "stands alone"),
        ("generate(do_sample=True)", "unknown generate argument"),
        ('generate(compile_config={"fullgraph": True})', "compiles only with"),
        ('generate(cache_implementation="static", compile_config={"fulgraph": True})', "'fullgraph'"),
        ("generate(num_assistant_tokens=3)", "add assistant_model"),
        ("generate(prompt_lookup_num_tokens=0)", "1 or more"),
    ],
)
def test_a_wrong_spec_is_refused_without_repeating_a_secret(spec, message):
    with pytest.raises(UsageError, match=re.escape(message)) as refusal:
        parse_mode(spec)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("mode", "reference"),
    [
        (
            'server("http://127.0.0.1:1/v1/", waive_evidence=True, dialect="vllm")',
            'server("http://127.0.0.1:1")',
        ),
        ("vllm(enforce_eager=True, waive_evidence=True)", None),
    ],
)
def test_a_waiver_cannot_make_a_side_its_own_reference(mode, reference):
    with pytest.raises(UsageError, match="its own reference"):
        make_case("m", mode, reference=reference)


def test_vllms_reference_is_its_own_eager_mode_unless_another_is_named():
    fast = 'vllm(compilation_config=3, speculative_config={"method": "ngram"}, max_model_len=64)'
    assert str(make_case("m", fast).reference) == "vllm(enforce_eager=True, max_model_len=64)"
    words = shlex.split(rerun_command(make_case("m", fast, reference="eager", atol=0.1)))
    assert words[words.index("--reference") + 1] == "eager"
    with pytest.raises(UsageError, match="different eager references"):
        make_case("m", [fast, "vllm"])


def test_llamacpp_needs_its_file():
    with pytest.raises(UsageError, match=r"no GGUF file 'absent\.gguf'"):
        check("absent.gguf", "llamacpp", atol=0.1)


def test_driving_an_engine_imports_neither_torch_nor_vllm():
    modules = "checks.hand_written", "cli.traces"
    engines = "engines.servers.runner", "engines.vllm.runner", "compat", "engines.generate.part"
    names = [f"graphparity.{name}" for name in modules] + [f"graphparity_modes.{name}" for name in engines]
    program = f"import sys, {', '.join(names)}; print({{'torch', 'transformers', 'vllm'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("args", "hidden"), [("-ngl 0", True), ("-ngl 99", False), ("-ngl 0 --op-offload", False)]
)
def test_llama_cpp_with_no_layer_on_the_gpu_multiplies_nothing_there(args, hidden):
    case = make_case("a.gguf", f"llamacpp(args={args!r})")
    assert (case.modes[0].parts[0].command(case)[-2:] == ("--device", "none")) is hidden


def test_sglang_gets_an_attention_that_has_float32(monkeypatch):
    def command(args="", **options):
        case = make_case("a/model", f"sglang(args={args!r})", **options)
        return case.modes[0].parts[0].command(case)

    monkeypatch.setattr("shutil.which", lambda name: name)
    assert "triton" in command() and "triton" not in command(dtype="bfloat16")
    with pytest.raises(Unavailable, match="use --dtype bfloat16"):
        command("--attention-backend fa3")
