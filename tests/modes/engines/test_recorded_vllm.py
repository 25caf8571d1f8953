"""What vLLM 0.30.0 really answered, through `compare_outputs` and through the server's dialect."""

import contextlib
import math
from types import SimpleNamespace

import pytest

from engine_toy import Toy, serving
from graphparity import ParityError, UsageError, Verdict, check
from graphparity.checks.api import make_case
from graphparity.checks.hand_written import compare_outputs
from graphparity.runner import RunSpec
from graphparity_modes.engines.servers.client import Client
from graphparity_modes.engines.servers.dialect import Served
from graphparity_modes.engines.servers.vllm import VllmDialect
from modes.engines.recorded_vllm import MODEL, STEPS, recorded


def outputs(side):
    def completion(output):
        steps = [
            {token: SimpleNamespace(logprob=value, decoded_token=text) for token, value, text in step}
            for step in output["logprobs"]
        ]
        return SimpleNamespace(token_ids=output["token_ids"], logprobs=steps)

    return [
        SimpleNamespace(prompt_token_ids=output["prompt_token_ids"], outputs=[completion(output)])
        for output in recorded("offline")[side]["outputs"]
    ]


def failure(*arguments, **options):
    with pytest.raises(ParityError) as raised:
        compare_outputs(*arguments, **options)
    return raised.value.result.checks[0]


def test_outputs_that_agree_pass_only_with_a_waiver():
    found = failure(outputs("eager"), outputs("compiled"))
    assert found.verdict is Verdict.UNVERIFIED
    assert "no evidence" in found.reasons[0]
    result = compare_outputs(outputs("eager"), outputs("compiled"), atol=0.0001, waive_evidence=True)
    assert result.checks[0].tally.steps == 12
    assert "evidence was waived" in repr(result)


def test_an_error_that_decode_allows_is_a_mismatch_at_prefill():
    shifted = outputs("compiled")
    for step in shifted[1].outputs[0].logprobs:
        for entry in step.values():
            entry.logprob -= 0.1
    assert [(finding.request, finding.step) for finding in failure(outputs("eager"), shifted).findings] == [
        (1, 0)
    ]


def test_a_nan_or_a_missing_token_in_outputs_is_a_mismatch():
    broken = outputs("compiled")
    list(broken[0].outputs[0].logprobs[2].values())[-1].logprob = math.nan
    del broken[1].outputs[0].token_ids[-1], broken[1].outputs[0].logprobs[-1]
    assert [finding.kind for finding in failure(outputs("eager"), broken).findings] == [
        "non-finite",
        "length",
    ]


def test_placeholders_in_outputs_leave_only_tokens_to_compare():
    drafted = outputs("compiled")
    only = drafted[0].outputs[0]
    only.logprobs[1] = {only.token_ids[1]: SimpleNamespace(logprob=0.0)}
    assert "only tokens" in repr(compare_outputs(outputs("eager"), drafted, waive_evidence=True))
    only.token_ids[2] = 7
    assert failure(outputs("eager"), drafted).findings[0].kind == "decode-token"


def test_outputs_that_cannot_be_compared_are_refused():
    eager, bare = outputs("eager"), outputs("compiled")
    for output in bare:
        output.outputs[0].logprobs = None
    for other, message in [
        (eager, "the same output"),
        (bare, "logprobs=20"),
        ([], "no log-probabilities"),
        (["text"], "list of RequestOutputs"),
        (outputs("compiled")[:2], "3 and 2 requests"),
        (outputs("compiled")[::-1], "another prompt"),
    ]:
        with pytest.raises(UsageError, match=message):
            compare_outputs(eager, other, waive_evidence=True)
    with pytest.raises(UsageError, match="atol must be a finite number"):
        compare_outputs(eager, outputs("compiled"), atol=math.nan)


class Replay(Toy):
    def __init__(self):
        super().__init__("vllm")
        self.heard = recorded("server")["eager"]

    def answer(self, path, headers, body):
        if path != "/v1/completions":
            return (
                (200, page)
                if (page := self.heard["pages"].get(path))
                else super().answer(path, headers, body)
            )
        if body["logprobs"] > 20:
            return self.heard["too_many"]
        return 200, next(answer for prompt, answer in self.heard["completions"] if prompt == body["prompt"])


@pytest.fixture
def replays():
    with contextlib.ExitStack() as stack:
        yield {side: stack.enter_context(serving(Replay())) for side in ("reference", "candidate")}


def judge(replays, **options):
    prompts = [prompt for prompt, _ in replays["reference"].heard["completions"]]
    mode = f'server("{replays["candidate"].url}", waive_evidence=True)'
    options |= {"reference": f'server("{replays["reference"].url}")', "steps": STEPS, "atol": 0.001}
    return check(MODEL, mode, prompts=prompts, **options).checks[0]


def test_a_real_servers_answers_pass_until_one_value_is_wrong(replays):
    assert judge(replays).ok
    top = replays["candidate"].heard["completions"][1][1]["choices"][0]["logprobs"]["top_logprobs"][2]
    top.update({token: value - 0.01 for token, value in top.items()})
    assert [(finding.request, finding.step) for finding in judge(replays).findings] == [(1, 2)]


def test_a_real_servers_cap_is_named_with_its_fix(replays):
    assert "--max-logprobs" in judge(replays, top_k=50).reasons[0]


@pytest.mark.parametrize(("side", "flags"), [("eager", ()), ("compiled", ()), ("eager", ("--hf-overrides",))])
def test_a_real_servers_log_shows_its_compilation_and_whether_an_oracle_fits(replays, side, flags):
    server, case = replays["candidate"], make_case(MODEL, "compile")
    card, log = server.heard["pages"]["/v1/models"]["data"][0], "\n".join(recorded("server")[side]["log"])
    client, command = Client(server.url, "", 60), ("vllm", "serve", *flags)
    dialect = VllmDialect(Served(RunSpec(case, case.reference), client, card, command, lambda: log))
    assert dialect.account().features["compilation"] is (side == "compiled")
    assert dialect.describe().provenance == {"version": "0.30.0", "dtype": "float32"}
    assert bool(dialect.describe().variants) is bool(flags)
