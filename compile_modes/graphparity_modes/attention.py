"""`attention`: another of transformers' attention implementations. It imports torch only inside methods."""

from dataclasses import dataclass
from typing import Any

from graphparity.errors import Unavailable, UsageError, first_line
from graphparity.mode import Part, Stage
from graphparity_modes.inprocess.site import Site


@dataclass(frozen=True)
class Attention(Part):
    """One of transformers' attention implementations, or one that you have registered with it."""

    name = "attention"
    stage = Stage.MODEL
    example = 'attention("flex_attention"), attention("eager")'
    repeats = True  # so that it may follow the patch that registers it
    _unnamed = "implementation"

    implementation: str

    def apply(self, subject: Any, site: Site) -> Any:
        from graphparity_modes.models.layers import require_transformers, text_config

        require_transformers(subject, self.name)
        before = text_config(subject)._attn_implementation
        try:
            subject.set_attn_implementation(self.implementation)
        except ImportError as error:
            raise Unavailable(f"{self} cannot run here ({first_line(error)})") from None
        except ValueError as error:
            raise UsageError(f"transformers refuses {self}: {first_line(error)}") from None
        # transformers only warns if the model cannot switch.
        if (now := text_config(subject)._attn_implementation) != self.implementation:
            site.doubt(f"{self} did not take effect: the model still runs {now}")
        elif (
            now == before
            and site.spec
            and site.spec.role == "candidate"
            and not site.spec.case.reference.at(Stage.MODEL)
        ):
            site.doubt(
                f"the reference runs {now} attention too; name another, or give it one with --reference"
            )
        site.mark_always(self)
        site.counts(self)["replaces"] = before
        return subject
