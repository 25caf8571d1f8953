"""A failure that the config lists as expected. It must go on failing, and in the same way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from graphparity.base.check import Check, Verdict
from graphparity.base.errors import UsageError
from graphparity.rule.module_report import MODULE_KIND

# These say more than "the numbers differ", so a known mismatch covers them only if it names them.
_GRAVE_KINDS = frozenset(
    {
        "non-finite",
        "length",
        "emitted-token",
        "golden-answer",
        "out-of-bounds write",
        "out-of-bounds read",
        "exception",
    }
)


@dataclass(frozen=True)
class KnownFailure:
    reason: str
    verdict: Literal["mismatch", "unverified"] = "mismatch"
    kinds: tuple[str, ...] = ()  # the kinds of finding that it may have
    match: str = ""  # text that a finding, a reason or the worker's output holds

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise UsageError("a known failure needs a reason; say why it fails, or link to its bug")
        if self.verdict == "unverified" and not self.match.strip():
            raise UsageError("any crash would fit this known failure; add match, with some of its message")

    def deviation(self, checks: Sequence[Check]) -> str | None:
        """How a failed check and its twin differ from this known failure; None if they match it."""
        if (verdict := Verdict.worst(check.verdict for check in checks)) != self.verdict:
            return f"it is listed as {self.verdict}, and is {verdict}"
        findings = [finding for check in checks for finding in check.findings]
        kinds = {finding.kind for finding in findings}
        kinds = kinds - {MODULE_KIND} or kinds  # beside other findings, it only names their place
        if others := kinds - set(self.kinds) if self.kinds else kinds & _GRAVE_KINDS:
            return f"it has findings of a kind that is not listed: {', '.join(sorted(others))}"
        texts = [text for finding in findings for text in (finding.place, finding.message)]
        texts += [text for check in checks for text in (*check.reasons, check.output)]
        return None if any(self.match in text for text in texts) else f"it does not say {self.match!r}"
