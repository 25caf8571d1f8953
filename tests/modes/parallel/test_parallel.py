import os

import psutil
import pytest

from graphparity import UsageError, check
from graphparity.base.dotted import Named
from graphparity.base.workload import Batch, Request, Workload
from graphparity.checks.api import make_case
from graphparity.runner import RunSpec
from graphparity.workers.worker import Worker, worker_for
from graphparity_modes.models.load import read_model

PROMPTS = ["The tide goes out twice", "def f(x):", "one two one two one"]
SHORT = {"prompts": PROMPTS, "steps": 4}
DRAFT = 'model="tiny:llama,layers=2"'


def test_two_ranks_hold_half_the_weights_each_and_agree_with_one_through_a_reload():
    (found,) = check("tiny:qwen2", "tp(size=2)", effort="quick", batch_size=2, steps=2).checks
    assert found.ok, found.reasons
    assert found.evidence["tp"]["share_of_weights_on_a_rank"] < 0.6 and found.evidence["tp"]["collectives"]
    assert "the same weights loaded again" in found.coverage.reached


def test_experts_are_split_too():
    (found,) = check("tiny:mixtral", "tp+graph(sizes=[4])", **SHORT).assert_ok().checks
    assert found.evidence["tp"]["share_of_weights_on_a_rank"] < 0.6


@pytest.mark.parametrize(("stored", "dtype"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_a_checkpoint_stays_in_its_file_until_a_rank_takes_its_share(stored, dtype, tmp_path):
    read_model("tiny:qwen2", stored, False)[0].save_pretrained(tmp_path)
    weight = read_model(str(tmp_path), dtype, False, mapped=True)[0].model.layers[0].mlp.up_proj.weight
    (file,) = (each for each in psutil.Process().memory_maps(False) if each.path.startswith(str(tmp_path)))
    first, last = (int(address, 16) for address in file.addr.split("-"))
    assert first <= weight.data_ptr() < last
    check(tmp_path, "tp", dtype=dtype, twin=False, update_weights=True, **SHORT).assert_ok()


def test_quantized_weights_are_sharded_captured_and_reloaded():
    options = {"effort": "quick", "batch_size": 1, "steps": 2, "quantization": "int8"}
    result = check("tiny:llama,layers=1", "tp+graph(sizes=[2])", **options)
    assert result.ok, result


@pytest.mark.parametrize("architecture", ["phi3", "starcoder2"])
def test_plans_that_gather_or_have_biases_pass(architecture):
    result = check(f"tiny:{architecture}", "tp", **SHORT)
    assert result.ok, result


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [
        (f"draft({DRAFT}, k=3)", "float32"),
        ("ngram(k=5, lookup=3)", "float32"),
        (f"draft({DRAFT}, k=5, tp=1)", "bfloat16"),
    ],
)
def test_speculation_on_two_ranks_equals_plain_decoding(mode, dtype):
    options = {"prompts": PROMPTS[:2], "steps": 32, "seed": 1, "dtype": dtype}
    result = check("tiny:llama", f"tp(size=2)+{mode}", **options)
    assert result.ok, result
    assert (result.checks[-1].tally.steps, result.checks[-1].tally.ties) == (64, 0)


def test_the_reference_can_be_parallel_too_which_dynamic_quantization_needs():
    options = {"quantization": "int8-dynamic", **SHORT}
    with pytest.raises(UsageError, match=r"use tp\(size=2\) in the reference"):
        check("tiny:llama,layers=1", "tp+graph", **options)
    result = check("tiny:llama,layers=1", "tp+graph(sizes=[4])", reference="tp(size=2)", **options)
    assert result.ok, result


def test_a_rank_that_disagrees_with_a_right_rank_0_is_a_mismatch():
    (found,) = check("tiny:llama", 'tp+patch("rank_doubles:drift_after_the_last_collective")', **SHORT).checks
    assert found.verdict == "mismatch"
    assert any("the ranks disagree: rank 1" in reason for reason in found.reasons)


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        ("die", "rank 1 was killed (SIGKILL)"),
        ("fail", "rank 1 raised ZeroDivisionError"),
        ("fail_in_nccl", "rank 1 raised RuntimeError: NCCL error"),
        ("fail_while_rank_0_is_stuck", "rank 1 raised ZeroDivisionError"),
        pytest.param("hang", "rank 1 hung", marks=pytest.mark.slow),
    ],
)
def test_a_lost_rank_ends_the_check_and_leaves_no_process(patch, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    timeout = 20 if patch == "hang" else 900
    (found,) = check("tiny:llama", f'tp+patch("rank_doubles:{patch}")', timeout=timeout, **SHORT).checks
    assert found.verdict == "unverified" and words in found.reasons[0]
    pids = [int(path.name.removeprefix("rank-")) for path in tmp_path.glob("rank-*")]
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))


def test_ranks_listen_on_loopback_only():
    case = make_case("tiny:llama", "tp")
    with worker_for(case, "tp") as worker:
        worker.open(Named(case.modes[0].runner), RunSpec(case, case.modes[0]))
        first = psutil.Process(worker.call(os.getpid))
        ranks = [first, *(child for child in first.children() if "janitor" not in child.cmdline())]
        addresses = {connection.laddr.ip for rank in ranks for connection in rank.net_connections()}
    assert len(ranks) == 2 and os.getpid() != first.pid
    assert addresses and addresses <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(
    ("model", "mode", "words"),
    [
        ("tiny:llama", "tp(size=3)", "4 attention heads and 2 key-value heads, which 3 ranks .* a size of 2"),
        ("tiny:llama", "tp(size=4)", "4 ranks cannot share evenly"),
        ("tiny:gpt2", "tp", "no sharding plan"),
        ("tiny:llama", 'tp+draft(model="tiny:gpt2")', "no sharding plan .* give the draft tp=1"),
        ("tiny:llama", "tp(size=1)", "leave tp out"),
        ("tiny:llama", "tp+export", "cannot be combined"),
    ],
)
def test_what_cannot_be_sharded_is_refused_before_anything_loads(model, mode, words):
    messages = []
    with pytest.raises(UsageError, match=words):
        check(model, mode, progress=messages.append)
    assert not messages


@pytest.mark.slow
def test_ranks_that_are_spawned_instead_of_forked_run_too():
    case = make_case("tiny:llama", "tp")
    with Worker("tp", timeout=case.timeout) as worker:
        worker.call(Named("rank_doubles:start_ranks_as_on_a_gpu"))
        runner = worker.open(Named(case.modes[0].runner), RunSpec(case, case.modes[0]))
        trace = runner.run(Workload((Batch((Request((5, 3, 8), steps=2),)),)), None)
        worker.close()
    assert trace.counts["tp"]["collectives"] == 14 and not trace.doubts


@pytest.mark.long
def test_tp_with_compile_passes():
    result = check("tiny:llama,layers=1", "tp+compile", **SHORT)
    assert result.ok, result


@pytest.mark.long
def test_smollm2_on_three_ranks_with_ngram_equals_plain_decoding():
    prompts = ["one two three, one two three, one", "def count_words(text):"]
    (found,) = check("HuggingFaceTB/SmolLM2-135M", "tp(size=3)+ngram(k=5, lookup=3)", prompts=prompts).checks
    assert found.ok and (found.tally.steps, found.tally.ties) == (64, 0), found.reasons
