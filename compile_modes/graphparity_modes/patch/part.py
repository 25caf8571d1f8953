from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from graphparity.base.dotted import is_reference, resolve, resolve_function
from graphparity.base.periods import period_in_code
from graphparity.errors import UsageError
from graphparity.mode import Mode, Part, Stage, Traits, spell_precision
from graphparity.runner import RunSpec
from graphparity_modes.inprocess.site import Site

_WAIVED = "evidence was waived: this verdict does not show that the patch took effect"


@dataclass(frozen=True)
class Patch(Part):
    """Calls fn(model) on the candidate's own model; a returned model replaces it."""

    name = "patch"
    stage = Stage.MODEL
    example = 'patch("pkg:fn")'
    repeats = True
    _unnamed = "target"

    target: str
    # Neither changes what runs, so neither can make a side differ from its own reference.
    proof: str | None = field(default=None, compare=False)  # a callable that must run in compared steps
    waive_evidence: bool = field(default=False, compare=False)
    precision: str | None = None  # if it quantizes, or computes in a coarser dtype than the check's

    def __post_init__(self) -> None:
        spell_precision(self)
        if not is_reference(self.target):
            raise UsageError(f'patch takes a function as "package.module:name", not {self.target!r}')
        if self.proof is not None and not is_reference(self.proof):
            raise UsageError(f'patch.proof names a callable as "package.module:name", not {self.proof!r}')
        if self.proof and self.waive_evidence:
            raise UsageError("patch is given both a proof and waive_evidence; keep one")

    @property
    def traits(self) -> Traits:
        return Traits(period=period_in_code(self.target))

    def unproved(self) -> Part:
        return replace(self, proof=None, waive_evidence=True)

    def preflight(self, spec: RunSpec) -> None:
        resolve_function(self.target, "model")

    def apply(self, subject: Any, site: Site) -> Any:
        from graphparity_modes.inprocess.host import context_of
        from graphparity_modes.machine import private
        from graphparity_modes.patch.difference import StepWatcher, StockSteps, leaving_no_cache
        from graphparity_modes.triton_kernels.launches import interpret_triton
        from graphparity_modes.watch.fallbacks import Fallbacks
        from graphparity_modes.watch.lines import note_unreached

        assert site.spec and site.workload, "only a model is patched"
        if site.device.type == "cpu":
            interpret_triton()
        # Before the import, because a module may do its patching as it loads.
        probe = StepWatcher(site, site.workload, context_of(subject), Fallbacks(self.target))
        with leaving_no_cache(subject):
            before, stock = probe.warm_up(subject), None
            if site.spec.twin or not self.waive_evidence:  # a twin's casts decide its limits
                stock = StockSteps(self, self.target, site, probe, subject, before.repeatable)
        was_eager = not private.graphs_compiled()  # or else any change to its code compiles it again
        with probe.fallbacks.watching():
            model = self._patched(subject, site)
        graphs = private.graphs_compiled()  # a patch's self-test compiles nothing that a step runs
        if not probe.warm_up(model).settled and before.settled:
            site.doubt(f"with {self}, the same step gives other logits the first time than later")
        if stock is None or self.waive_evidence:
            site.note(_WAIVED)
            site.log.closers += [partial(stock.name_casts, model)] if stock else []
        elif was_eager and private.graphs_compiled() > graphs:
            stock.report("compiled graphs")
        else:
            compare = partial(stock.name_idle_modules if self.proof else stock.require_difference, model)
            if self._changes_model_last(site.spec.mode) and not site.workload.updates_weights:
                # After the compared steps, so that no probe grows a buffer or fills a cache ahead of them.
                site.log.closers.append(compare)
            else:
                compare()
        if not (site.spec.mode.at(Stage.STEP) or private.graphs_compiled()):  # Dynamo would trace the tracer
            note_unreached(site, self.target)
        return model

    def _patched(self, model: Any, site: Site) -> Any:
        from graphparity_modes.compile.evidence import watching_own_compiles
        from graphparity_modes.patch.named_kernel import NamedKernel

        with watching_own_compiles(site):
            change = resolve(self.target)
            if self.proof:
                NamedKernel(self, self.proof, site).watch()
            else:
                site.mark_always(self)
            return self._replacement(change(model), model)

    def _changes_model_last(self, mode: Mode) -> bool:
        return mode.at(Stage.MODEL)[-1] is self and not mode.at(Stage.LAUNCH)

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
