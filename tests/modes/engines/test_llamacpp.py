"""A real `llama-server`, found on PATH, on an f32 GGUF made from SmolLM2-135M."""

import importlib.util
import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from graphparity import SHORT_PROMPTS, UsageError, Verdict, check, check_invariance
from graphparity.case import Case
from graphparity.checks.cases import run_case
from graphparity.cli.main import main
from graphparity.flow.memo import Memo
from graphparity.results.result import write_json
from graphparity_modes.engines.servers.client import Client
from graphparity_modes.engines.servers.process import Process

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH"),
    pytest.mark.skipif(importlib.util.find_spec("gguf") is None, reason="the gguf package is not installed"),
]

MODEL = "HuggingFaceTB/SmolLM2-135M"
SMALL = "-t 1 -c 1024"


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    from modes.engines.gguf_writer import write_gguf

    path = write_gguf(MODEL, tmp_path_factory.mktemp("gguf") / "SmolLM2-135M-f32.gguf")
    yield str(path)
    path.unlink()


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    """A checkpoint and its GGUF, for the tests that make many passes and need no sensible text."""
    from modes.engines.gguf_writer import write_gguf, write_shallow

    folder = write_shallow(MODEL, 3, tmp_path_factory.mktemp("shallow"))
    return str(folder), str(write_gguf(str(folder), tmp_path_factory.mktemp("gguf") / "shallow.gguf"))


@pytest.fixture(scope="module")
def against_plain(gguf):
    """Checks these flags against a server without flash attention, which runs only once."""
    memo = Memo()

    def run(flags, prompts=SHORT_PROMPTS, **options):
        mode, reference = (f'llamacpp(args="{SMALL} {each}")' for each in (flags, "-fa off"))
        case = Case.build(model=gguf, modes=[mode], reference=reference, prompts=prompts, steps=8, **options)
        result = run_case(case, memo=memo)
        print(repr(result))
        return result.checks[0]

    return run


def test_flash_attention_passes_against_none(against_plain):
    found = against_plain("-fa on")
    assert found.ok
    assert "only the candidate used: flash attention" in found.notes


@pytest.mark.parametrize("fault", ["--rope-freq-base 90000", "-ctk q4_0 -ctv q4_0"])
def test_a_fault_is_caught_and_every_step_is_still_compared(against_plain, fault):
    found = against_plain(f"-fa on {fault}")
    assert found.verdict is Verdict.MISMATCH
    assert found.tally.steps == 64


def test_a_server_that_shows_no_other_path_is_unverified(against_plain):
    found = against_plain("-fa off --no-warmup")
    assert found.verdict is Verdict.UNVERIFIED
    assert "no evidence" in found.reasons[0]


def test_speculation_is_compared_by_its_tokens(against_plain):
    drafting = "-fa off --spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4"
    found = against_plain(drafting, prompts=["one two three " * 4 + "one"], atol=0.05)
    assert found.ok
    assert found.evidence["llamacpp"]["accepted"] > 0
    assert any("only tokens were compared" in note for note in found.notes)


def test_a_quantized_gguf_raises_no_false_alarm_and_needs_its_checkpoint_once_it_is_running(gguf, tmp_path):
    """Its rounding jumps, yet no change to a request's shape moves it at all."""
    small, options = str(tmp_path / "q8.gguf"), {"prompts": ["Seven times eight is"], "steps": 16}
    subprocess.run(["llama-quantize", gguf, small, "Q8_0", "1"], check=True, capture_output=True)
    on, off = (f'llamacpp(args="{SMALL} -fa {flash}")' for flash in ("on", "off"))
    check(small, on, reference=off, **options).assert_ok()
    process = Process(["llama-server", "--model", small, *SMALL.split()], str(tmp_path / "log"), "")
    try:
        with pytest.raises(UsageError, match=r"quantized GGUF.*give the checkpoint as MODEL"):
            check(small, on, reference=f'server("{process.url}", startup=120)', **options)
    finally:
        process.stop()


@pytest.mark.long
def test_a_running_server_agrees_with_transformers_and_survives_emoji_and_end_tokens(gguf, tmp_path):
    awkward = ["😀😀😀😀 😀😀", "🙂 The end.<|endoftext|>", "a<|endoftext|>a<|endoftext|>a<|endoftext|>a"]
    process = Process(["llama-server", "--model", gguf, *SMALL.split()], str(tmp_path / "log"), "")
    try:
        mode = f'server("{process.url}", startup=120)'
        result = check(MODEL, mode, prompts=[*SHORT_PROMPTS[:5], *awkward], steps=8)
        print(repr(result))
        assert result.ok
        assert result.checks[0].evidence["server"]["fed_singly"] >= 7
        plainly = f'server("{process.url}", dialect="openai", precision="float16")'
        (found,) = check(MODEL, plainly, prompts=SHORT_PROMPTS[:3], steps=6).assert_ok().checks
        assert (found.tally.top_k, found.tally.steps) == (5, 18)
        assert Client(process.url, "", 60).json("/health") == {"status": "ok"}
    finally:
        process.stop()


LONG = [" ".join(SHORT_PROMPTS[at : at + 6]) for at in (0, 2)]


def test_its_prompt_cache_passes_only_once_it_is_hit(gguf):
    cold = f'llamacpp(args="{SMALL}")'
    warm = f'llamacpp(args="{SMALL} -np 1", prefix_cache=True, waive_evidence=True)'
    options = {"reference": cold, "steps": 3, "atol": 0.02, "batch_size": 1}
    assert (
        "only the candidate used: prefix cache"
        in check(gguf, warm, prompts=LONG[:1] * 2, **options).assert_ok().checks[0].notes
    )
    assert "was never used" in check(gguf, warm, prompts=LONG[:1], **options).checks[0].reasons[0]


def test_every_relation_of_invariance_holds_with_no_oracle(shallow):
    _, gguf = shallow
    result = check_invariance(gguf, f'llamacpp(args="{SMALL}")', prompts=LONG, steps=6)
    print(repr(result))
    assert len(result.assert_ok().checks) == 4


def test_explain_names_the_one_faulty_setting_among_five(shallow, tmp_path):
    _, gguf = shallow
    five = f"{SMALL} -fa on -ub 64 --rope-freq-base 10000 --no-warmup -np 2"
    options = {
        "reference": f'llamacpp(args="{SMALL} -fa off")',
        "prompts": LONG[:1],
        "steps": 1,
        "atol": 0.02,
    }
    write_json(tmp_path / "result.json", check(gguf, f'llamacpp(args="{five}")', **options))
    main(["explain", "-q", str(tmp_path / "result.json"), "--json", str(tmp_path / "why.json")])
    assert json.loads((tmp_path / "why.json").read_text())["settings"] == ["--rope-freq-base"]


@pytest.mark.long
def test_a_sampler_that_starts_every_request_from_one_seed_is_caught(gguf):
    mode = f'llamacpp(args="{SMALL} --parallel 4 --seed 1")'
    (found,) = check(gguf, mode, sampling="temperature=0.7, top_p=0.9", effort="quick").checks
    assert found.verdict == Verdict.MISMATCH
    assert "sampling-dependence" in {finding.kind for finding in found.findings}


def test_a_quantized_gguf_is_held_to_its_checkpoint_and_a_slip_in_it_is_named(shallow, tmp_path):
    from gguf import GGUFReader

    model, gguf = shallow
    memo, small = Memo(), str(tmp_path / "q8.gguf")
    subprocess.run(["llama-quantize", gguf, small, "Q8_0", "1"], check=True, capture_output=True)

    def against_the_checkpoint(flags=""):
        mode = f'llamacpp("{small}", args="{SMALL} {flags}", waive_evidence={bool(flags)})'
        found = run_case(Case.build(model=model, modes=[mode], prompts=LONG, steps=8), memo=memo).checks[0]
        print(found.findings, found.notes, found.tally.margin)
        return found

    healthy = against_the_checkpoint()
    assert (
        healthy.ok
        and healthy.noise.precision == "int8-blocks"
        and healthy.figures["quantization"]["kl"] < 0.01
    )
    assert against_the_checkpoint("--rope-freq-base 10000").verdict == "mismatch"
    file = GGUFReader(small, "r+")
    epsilon = file.get_field("llama.attention.layer_norm_rms_epsilon")
    epsilon.parts[epsilon.data[0]][0] = 1e-6
    next(tensor for tensor in file.tensors if tensor.name == "blk.2.ffn_norm.weight").data[:] *= 1.01
    file.data.flush()
    said = {finding.kind: finding.message for finding in against_the_checkpoint().findings}
    assert "is 1e-06, and the checkpoint's rms_norm_eps is 1e-05" in said["header"]
    assert said["weights"].endswith("blk.2.ffn_norm.weight")


def test_adapters_pass_and_two_that_change_places_are_caught(shallow, tmp_path):
    model, gguf = shallow
    swapping = tmp_path / "llama-server"
    swapping.write_text(
        "#!/usr/bin/env python3\nimport os, sys\nwords = sys.argv[1:]\nat = words.index('--lora') + 1\n"
        "words[at] = ','.join(words[at].split(',')[::-1])\n"
        "os.execvp('llama-server', ['llama-server', *words])\n"
    )
    swapping.chmod(0o755)
    modes = [
        f'llamacpp("{gguf}", args="{SMALL}", binary="{binary}")' for binary in ("llama-server", swapping)
    ]
    right, wrong = check(model, modes, prompts=SHORT_PROMPTS[:3], steps=3, adapters=2).checks
    assert right.ok, right
    assert "with the adapter" in next(each.place for each in wrong.findings if each.request is not None)


def test_penalties_pass_and_a_gateway_that_halves_them_is_caught(shallow, tmp_path):
    _, gguf = shallow

    class Gateway(ThreadingHTTPServer):
        request_queue_size = 256  # the default of 5 drops some connections of a whole batch

    class Halving(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            if body and "presence_penalty" in body:
                body["presence_penalty"] /= 2
            status, _, answer = Client(process.url, "", 60).send(self.path, body, 60)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(answer.encode())

        do_POST = do_GET

    process = Process(["llama-server", "--model", gguf, *SMALL.split()], str(tmp_path / "log"), "")
    try:
        with Gateway(("127.0.0.1", 0), Halving) as gateway:
            threading.Thread(target=gateway.serve_forever, daemon=True).start()
            urls = process.url, f"http://127.0.0.1:{gateway.server_port}"
            modes = [f'server("{url}", startup=120)' for url in urls]
            right, wrong = check(gguf, modes, sampling="temperature=0, presence_penalty=2", steps=12).checks
            gateway.shutdown()
    finally:
        process.stop()
    assert right.ok, right
    assert wrong.findings and "presence_penalty" in wrong.findings[0].message, wrong.reasons
