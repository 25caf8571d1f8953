from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from graphparity.dotted import is_reference, resolve
from graphparity.errors import UsageError
from graphparity.mode import Part, Stage, literal

if TYPE_CHECKING:
    from graphparity.runner import RunSpec
    from graphparity_modes.site import Site


@dataclass(frozen=True)
class Patch(Part):
    """Calls fn(model) on the candidate's own model; a returned model replaces it."""

    name = "patch"
    stage = Stage.MODEL
    example = 'patch("pkg:fn")'
    repeats = True

    target: str

    def __post_init__(self) -> None:
        if not is_reference(self.target):
            raise UsageError(f'patch takes a function as "package.module:name", not {self.target!r}')

    def __str__(self) -> str:
        return f"{self.name}({literal(self.target)})"

    def preflight(self, spec: "RunSpec") -> None:
        if not callable(resolve(self.target)):
            raise UsageError(f"{self.target} is not callable; name a function that takes the model")

    def apply(self, subject: Any, site: "Site") -> Any:
        import torch

        from graphparity_modes.fingerprint import fingerprint
        from graphparity_modes.triton_kernels.launches import interpret_triton

        if site.device.type == "cpu":
            interpret_triton()
        # Before the import, because a module may do its patching as it loads.
        before = fingerprint(subject, site.device)
        returned = resolve(self.target)(subject)
        model = returned if isinstance(returned, torch.nn.Module) else subject
        changed = before.differences(fingerprint(model, site.device))
        site.counts(self).setdefault("changed", []).append(
            f"{', '.join(changed) or 'nothing'} ({self.target})"
        )
        if changed:
            site.mark_always(self)
        else:
            site.doubt(
                f"{self} changed nothing: a step has the same functions, ATen ops and numbers as before"
            )
        return model
