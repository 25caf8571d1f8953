"""One small check that most tests share, with its reference computed once."""

from graphparity.checks.api import make_case
from graphparity.checks.cases import run_case
from graphparity.flow.memo import Memo

# 7, 3 and 5 tokens under a tiny model, which reads bytes.
PROMPTS = ["The sea", "def", "Seven"]
TRACED = 'compile(backend="eager")'

MEMO = Memo()


def small_check(mode, model="tiny:llama", **options):
    case = make_case(model, mode, **{"prompts": PROMPTS, "steps": 6, **options})
    return run_case(case, memo=MEMO)


def patch(name):
    return f'patch("user_code:{name}")'


def places(result):
    return [(finding.request, finding.step) for finding in result.findings if finding.kind != "drift"]


def reasons(result):
    assert result.verdict == "unverified", result
    return " ".join(result.checks[0].reasons)
