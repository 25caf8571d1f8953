import json
import pickle
from pathlib import Path

import pytest
import torch

from graphparity import UsageError, score
from graphparity.cli.main import main
from graphparity.store.results import read_result
from graphparity.workloads.rollouts import RolloutFields, read_rollouts
from graphparity_modes.models.load import read_model

MODEL = "tiny:llama"
LINE = {"token_ids": [5, 6, 7, 8], "generation_logprobs": [0, 0, -1.5, -2]}


@pytest.fixture(scope="module")
def made():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
        from rollouts import rollouts

    def make(*arguments, model=MODEL, **options):
        torch.manual_seed(0)
        return rollouts(model, *arguments, **{"steps": 48, **options})

    return make


@pytest.fixture
def saved(tmp_path):
    def save(lines):
        (tmp_path / "rollouts.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return tmp_path / "rollouts.jsonl"

    return save


def verdicts(result):
    return {
        check.mode: check.findings[0].kind if check.findings else check.verdict for check in result.checks
    }


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_right_rollouts_pass_and_their_figures_stand_beside_rounding_s(dtype, made, saved, tmp_path, capsys):
    outputs = ["--json", tmp_path / "out.json", "--html", tmp_path / "out.html"]
    assert main(["score", MODEL, "-q", "--dtype", dtype, *map(str, [saved(made(dtype)), *outputs])]) == 0
    assert "k3 KL" in capsys.readouterr().out
    figures = read_result(tmp_path / "out.json").checks[1].figures["against_the_oracle"]
    assert 0.5 < figures["mean_absolute_difference"] / figures["mean_absolute_difference_of_rounding"] < 2


@pytest.mark.parametrize(("wrong", "right"), [("sampler", "trainer"), ("trainer", "sampler")])
def test_the_side_with_a_wrong_rope_base_is_named(wrong, right, made, saved):
    result = score(MODEL, saved(made("bfloat16", wrong)))
    assert verdicts(result) == {wrong: "likely-error", right: "pass"}
    assert "RoPE base" in result.findings[0].message and f"the {wrong} is wrong" in result.checks[1].notes


def test_repeated_rollouts_tighten_no_limit_and_a_wrong_repeat_is_still_found(made, saved):
    lines = made("bfloat16", rows=2)
    once, often = (score(MODEL, saved(lines * times)).checks[0] for times in (1, 100))
    assert often.ok and often.tally.margin == pytest.approx(once.tally.margin, rel=0.1)
    wrong = lines[0] | {"generation_logprobs": [[each - 1 for each in lines[0]["generation_logprobs"][0]]]}
    assert "line 3" in {finding.place for finding in score(MODEL, saved([*lines, wrong])).findings}


def test_values_after_a_temperature_and_a_cut_are_recognised(made, saved):
    lines = made("bfloat16", temperature=0.7, top_p=0.8)
    result = score(MODEL, saved(lines))
    assert verdicts(result) == {"sampler": "processed", "trainer": "pass"} and len(result.findings) == 1
    assert "--sampling 'temperature=0.7, top_p=0.8'" in result.findings[0].message
    declared = {"sampling": "temperature=0.7, top_p=0.8"}
    assert "biases their ratio" in score(MODEL, saved(lines), **declared).findings[0].message
    score(
        MODEL, saved(line | {"prev_logprobs": line["generation_logprobs"]} for line in lines), **declared
    ).assert_ok()


def test_a_shift_one_wrong_token_and_a_nan_are_each_found(made, saved):
    lines = made("bfloat16")
    for line in lines:
        line["prev_logprobs"][0].append(line["prev_logprobs"][0].pop(0))
    lines[2]["generation_logprobs"][0][40] -= 6
    lines[5]["generation_logprobs"][0][30] = float("nan")
    sampler, trainer = score(MODEL, saved(lines)).checks
    assert [finding.message for finding in trainer.findings] == [
        "off by one: each value is that of the next token"
    ]
    assert {"first in line 6", "line 3, position 40"} <= {finding.place for finding in sampler.findings}


@pytest.mark.parametrize("steps", [1, 2])
def test_answers_of_a_token_or_two_are_not_taken_for_shifted(steps, made, saved):
    assert score(MODEL, saved(made("bfloat16", steps=steps, rows=128))).ok


def test_any_other_file_is_read_by_naming_its_fields(made, saved):
    lines = [
        {"Prompt": ids[:24], "out": {"ids": ids[24:72], "logprobs": line["generation_logprobs"][0][24:72]}}
        for line in made("bfloat16")
        for ids in line["token_ids"]
    ]
    result = score(
        MODEL, saved(lines), prompt_field="prompt", tokens_field="out.ids", sampler_field="out.logprobs"
    )
    assert verdicts(result) == {"sampler": "pass"} and result.checks[0].tally.steps == 8 * 48


@pytest.mark.parametrize("lines", [[], [LINE | {"sample_loss_mask": [0.0]}]])
def test_nothing_to_score_is_unverified(lines, saved):
    assert score(MODEL, saved(lines)).verdict == "unverified"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_reads_the_same(encoding, tmp_path):
    (tmp_path / "file").write_bytes(f"\r\n{json.dumps(LINE).upper()}\r\n\r\n".encode(encoding))
    (rollout,) = read_rollouts(tmp_path / "file", RolloutFields())
    assert (rollout.line, rollout.first, rollout.values["sampler"].tolist()) == (2, 2, [-1.5, -2])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ({"ids": [1]}, "line 2: it has no 'token_ids', but ids; name one with --tokens-field"),
        (LINE | {"generation_logprobs": [0.5] * 4}, "values above 0"),
        (LINE | {"generation_logprobs": [-1] * 5}, "5 values for 4 tokens"),
        (LINE | {"token_ids": "the text"}, "not a list of numbers"),
        (LINE | {"token_ids": [5, 6, 7, 9999]}, "line 2 has the token id 9999"),
        (LINE | {"prev_logprobs": []}, "the trainer has no value at position 2"),
        (LINE | {"generation_logprobs": [-1, None], "token_loss_mask": [1, 1]}, "the sampler has no value"),
        ([1, 2], "one rollout on each line"),
    ],
)
def test_a_bad_line_is_refused_with_its_cause(line, words, saved):
    with pytest.raises(UsageError, match=words):
        score(MODEL, saved([LINE, line]))


def test_a_pickle_is_never_loaded(tmp_path):
    (tmp_path / "rollouts.pt").write_bytes(pickle.dumps(LINE))
    with pytest.raises(UsageError, match="pickles are never loaded"):
        score(MODEL, tmp_path / "rollouts.pt")


def test_the_readme_s_example_passes():
    score(MODEL, Path(__file__).parents[3] / "examples" / "rollouts.jsonl").assert_ok()


def shaped(line, trainer, pad):
    """One of NeMo-RL's lines, as another trainer holds it, with `pad` tokens of padding on each side."""
    ids, sampler, theirs = (
        line[name][0][:72] for name in ("token_ids", "generation_logprobs", "prev_logprobs")
    )
    zeros = [0] * pad
    if trainer == "slime":
        return {"prompt": "text", "tokens": ids, "rollout_log_probs": sampler[24:], "loss_mask": None}
    if trainer == "TRL":
        prompt = {"prompt_ids": zeros + ids[:24], "prompt_mask": zeros + [1] * 24}
        rest = {"completion_ids": ids[24:], "completion_mask": [1] * 48}
        rest |= {"sampling_per_token_logps": sampler[24:], "old_per_token_logps": theirs[24:]}
        return prompt | {name: values + zeros for name, values in rest.items()}
    lists = {"sequences": ids, "attention_mask": [1] * 72, "action_mask": [0] * 23 + [1] * 48}
    lists |= {"rollout_log_probs": sampler[1:], "action_log_probs": theirs[1:]}
    return {name: zeros + values + zeros for name, values in lists.items()}


@pytest.mark.parametrize("trainer", ["TRL", "slime", "OpenRLHF"])
@pytest.mark.parametrize("as_batch", [False, True])
def test_each_trainer_s_shape_reads_as_the_same_rollouts(trainer, as_batch, made, saved):
    def read(lines):
        each = read_rollouts(saved(lines), RolloutFields())
        return [(x.tokens.tolist(), x.first, x.scored.tolist(), x.values["sampler"].tolist()) for x in each]

    lines = made("bfloat16", rows=3)
    others = [shaped(line, trainer, pad) for pad, line in enumerate(lines)]
    batch = {name: [line[name] for line in others] for name in others[0]}
    assert read([batch] if as_batch else others) == read(lines)


def test_false_zeros_are_judged_or_else_refused(made, saved):
    lines = [shaped(line, "slime", 0) for line in made("bfloat16")]
    lines[3]["rollout_log_probs"] = [0.0] * 48
    assert "line 4" in {finding.place for finding in score(MODEL, saved(lines)).findings}
    with pytest.raises(UsageError, match="nothing says where the prompt ends"):
        score(MODEL, saved([LINE, LINE | {"generation_logprobs": [0.0] * 4}]))


@pytest.fixture(scope="module")
def updated(tmp_path_factory):
    """The model after a small update, its folder, and the model before."""
    new, old = (read_model(MODEL, dtype, False)[0] for dtype in ("float32", "bfloat16"))
    torch.manual_seed(0)
    for weight in new.parameters():
        weight.data *= 1 + 0.002 * torch.randn_like(weight)
    new.save_pretrained(folder := tmp_path_factory.mktemp("updated"))
    return read_model(str(folder), "bfloat16", False)[0], folder, old


@pytest.mark.parametrize("stale", ["", "KV cache came from the previous", "ran on the previous weights"])
@torch.no_grad()
def test_a_sampler_that_kept_the_previous_weights_or_their_prefixes_is_named(stale, updated, saved):
    new, folder, old = updated
    torch.manual_seed(1)
    tokens = torch.randint(5, 200, (96, 56))
    cache = (old if stale else new)(tokens[:, :39], use_cache=True).past_key_values
    logits = (old if "ran" in stale else new)(tokens[:, 39:-1], past_key_values=cache).logits
    values = logits.float().log_softmax(-1).gather(2, tokens[:, 40:, None])[..., 0]
    path = saved(
        {"token_ids": ids, "generation_logprobs": own}
        for ids, own in zip(tokens.tolist(), values.tolist(), strict=True)
    )
    if "KV" in stale:
        blind = score(folder, path)
        assert blind.ok and "--previous" in str(blind)
    result = score(folder, path, previous=MODEL)
    assert stale in result.findings[0].message if stale else result.ok


def test_previous_weights_that_cannot_be_told_apart_are_no_pass(made, saved):
    path = saved(made("bfloat16"))
    assert score(MODEL, path, previous=MODEL).verdict == "unverified"
    with pytest.raises(UsageError, match="has other tensors"):
        score(MODEL, path, previous="tiny:gpt2")
