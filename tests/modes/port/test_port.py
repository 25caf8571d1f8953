import json
from pathlib import Path

import pytest

from adopted_project import case, command, configure
from checking import small_check
from graphparity import SHORT_PROMPTS, UsageError, check, record_port

FEW = {"prompts": SHORT_PROMPTS[:4], "steps": 12}


def port(name, precision=None):
    return f'port("modes.port.port_doubles:{name}", precision={precision!r})'


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return command(capsys)


@pytest.mark.parametrize(
    ("name", "precision", "verdict"),
    [
        ("function", None, "pass"),
        ("wrong_base", None, "mismatch"),
        ("in_bfloat16", None, "mismatch"),
        ("in_bfloat16", "BF16", "pass"),
        ("int8", None, "mismatch"),
        ("int8", "int8", "pass"),
        ("int8_with_a_wrong_base", "int8", "mismatch"),
        ("Engine", None, "pass"),
        ("Listing", None, "pass"),
        ("Leaking", None, "mismatch"),
        ("Careless", None, "mismatch"),
    ],
)
def test_a_port_is_held_to_the_noise_of_the_precision_that_it_declares(saved_llama, name, precision, verdict):
    assert (result := small_check(port(name, precision), saved_llama, **FEW)).verdict == verdict, result


def test_a_budget_aims_the_workload_at_an_engine_s_scheduler(saved_llama):
    modes = [f'port("modes.port.port_doubles:{name}", budget=96)' for name in ("Telling", "Joining")]
    right, wrong = check(saved_llama, modes, effort="quick").checks
    assert (right.verdict, wrong.verdict) == ("pass", "mismatch")
    assert {"a second chunk", "an arrival while others run"} <= set(right.coverage.reached)


def test_steps_that_quantization_drowns_may_tie_and_still_hide_no_wrong_head(saved_llama):
    right, wrong = (
        small_check(port(name, "int4-weights"), saved_llama, **FEW).checks[0]
        for name in ("int4", "int4_with_other_tokens")
    )
    assert (right.verdict, wrong.verdict) == ("pass", "mismatch")
    assert wrong.tally.allowances["drowned step"]


def test_a_quantized_patch_passes_and_its_cost_stands_beside_plain_rounding_s(saved_llama):
    mode = 'patch("modes.port.port_doubles:as_int8", precision="int8")'
    (found,) = small_check(mode, saved_llama, **FEW).assert_ok().checks
    assert 0.5 < found.figures["quantization"]["kl"] / found.figures["plain_rounding"]["kl"] < 2
    assert any("costs a KL divergence" in note for note in found.notes)


def test_a_decoder_takes_in_process_parts_and_a_function_refuses_them(saved_llama):
    verdicts = [
        small_check(f"{port(name)}+graph(sizes=[4])", "own_decoders:example").verdict
        for name in ("decoder", "wrong_decoder")
    ]
    assert verdicts == ["pass", "mismatch"]
    with pytest.raises(UsageError, match="graph needs a decoder"):
        small_check(f"{port('function')}+graph", saved_llama, **FEW)


@pytest.mark.parametrize(
    ("mode", "words"),
    [
        (port("last_row_only"), "return one row for each token"),
        (port("nothing"), "returned a NoneType; return a function"),
        ('port("modes.port.port_doubles:function", block=8)', "describe an engine with add and step"),
        (port("function", "int9"), "unknown precision 'int9'"),
        ('port("own_decoders:example")', r"must be a function of \(model, dtype, device\)"),
    ],
)
def test_a_port_of_the_wrong_shape_is_told_what_to_return(saved_llama, mode, words):
    with pytest.raises(UsageError, match=words):
        small_check(mode, saved_llama, **FEW)


def test_a_port_has_golden_files(run, saved_llama):
    configure(case(model=saved_llama, modes=[port("function"), port("int8", "int8")]))
    assert run("golden", "update").code == 0
    configure(case(model=saved_llama, modes=[port("wrong_base")]))
    assert run("golden", "check").code == 1


def test_explain_names_the_first_wrong_layer(run, saved_llama):
    one = ("--prompt-json", "[[5,6]]", "--steps", "1")
    assert run("check", saved_llama, "--mode", port("one_wrong_layer"), *one, "--json", "r.json").code == 1
    assert run("explain", "r.json", "--json", "why.json").code == 0
    assert json.loads(Path("why.json").read_text())["module"] == "model.layers.1"


def test_a_trace_of_any_engine_is_judged_with_no_tolerance_and_its_slip_is_named(run, saved_llama):
    import torch

    from modes.port import port_doubles

    def compare(name, precision=None):
        with torch.no_grad():
            logits = getattr(port_doubles, name)(saved_llama, "float32", "cpu")
            record_port(logits, "eager.json", "port.json", precision=precision)
        return run("compare", "eager.json", "port.json", "--json", "r.json")

    record = (
        "record",
        saved_llama,
        "--prompt-json",
        json.dumps(FEW["prompts"]),
        "--steps",
        "12",
        "-o",
        "eager.json",
    )
    assert run(*record).code == 0
    assert [compare(name).code for name in ("function", "wrong_base")] == [0, 1]
    assert "matches the model with rope_theta=9000;" in run("explain", "r.json").out
    assert "record the reference again with --precision int8" in compare("int8", "int8").err
    assert run(*record, "--precision", "int8").code == 0
    assert [compare(name, "int8").code for name in ("int8", "int8_with_a_wrong_base")] == [0, 1]
    assert "record the reference again without --precision" in compare("wrong_base").err


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [
        'port("onnx_port:Engine")',
        'port("ctranslate2_port:load")',
        'port("ctranslate2_port:int8", precision="int8")',
    ],
)
def test_the_examples_of_real_runtimes_pass(saved_llama, mode, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples" / "ports")
    small_check(mode, saved_llama, **FEW).assert_ok()


def test_a_port_that_needs_files_is_told_how_to_save_a_tiny_model():
    with pytest.raises(UsageError, match="graphparity mini tiny:llama -o model"):
        small_check(port("function"))
