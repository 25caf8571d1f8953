"""A third party's mode: run attention through another of transformers' implementations."""

from dataclasses import dataclass
from typing import Any

from graphparity.mode import Part, Stage


@dataclass(frozen=True)
class Attention(Part):
    """Attention through another of transformers' implementations."""

    name = "attention"
    stage = Stage.MODEL
    example = 'attention(kernel="eager")'

    kernel: str = "eager"  # fields are the spec's arguments

    def apply(self, subject: Any, site: Any) -> Any:
        before = subject.config._attn_implementation
        subject.set_attn_implementation(self.kernel)
        after = subject.config._attn_implementation
        site.counts(self).update(kernel=after, instead_of=before)
        # Without a mark the check is unverified: a model may keep the kernel that it had.
        if after != before:
            site.mark_always(self)
        return subject
