from dataclasses import dataclass
from typing import Any

from graphparity.base.dotted import is_reference, resolve, resolve_function
from graphparity.base.errors import UsageError
from graphparity.base.part import Part, Stage
from graphparity.base.runner import RunSpec
from graphparity_modes.inprocess.site import Site


@dataclass(frozen=True)
class Patch(Part):
    """Calls fn(model) on the candidate's own model; a returned model replaces it."""

    name = "patch"
    stage = Stage.MODEL
    example = 'patch("pkg:fn")'
    repeats = True
    _unnamed = "target"

    target: str

    def __post_init__(self) -> None:
        if not is_reference(self.target):
            raise UsageError(f'patch takes a function as "package.module:name", not {self.target!r}')

    def preflight(self, spec: RunSpec) -> None:
        resolve_function(self.target, "model")

    def apply(self, subject: Any, site: Site) -> Any:
        from graphparity_modes.compile.fallbacks import watching_own_compiles
        from graphparity_modes.patch.fingerprint import fingerprint
        from graphparity_modes.triton_kernels.launches import interpret_triton

        if site.device.type == "cpu":
            interpret_triton()
        # Before the import, because a module may do its patching as it loads.
        before = fingerprint(subject, site.device)
        with watching_own_compiles(site):
            model = self._replacement(resolve(self.target)(subject), subject)
        after = fingerprint(model, site.device)
        if before.settled and not after.settled:
            site.doubt(f"with {self}, the same step gives other logits the first time than later")
        changed = before.differences(after)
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

    def _replacement(self, returned: Any, model: Any) -> Any:
        """The model to use after the patch. Other results are ignored, but a stray callable is refused."""
        import torch

        if isinstance(returned, torch.nn.Module):
            return returned
        members = returned if isinstance(returned, tuple) else (returned,)
        if any(callable(member) and member is not model for member in members):
            raise UsageError(
                f"{self.target} returned a {type(returned).__name__}; return a model alone, or None"
            )
        return model
