"""Python that builds a model with no graphparity in it, for a script that can be filed upstream."""

from importlib.metadata import version
from pprint import pformat

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from graphparity.base.registry import TINY_PREFIX
from graphparity.case import Case
from graphparity_modes.models.load import is_factory, is_seeded, load_skeleton

_SEEDED = """\
config = transformers.AutoConfig.for_model({kind!r}, **{fields})
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_config(config).eval()
for weight in model.parameters():  # with the usual small weights, attention would barely matter
    noise = torch.randn_like(weight)
    weight.data = noise / weight.shape[-1] ** 0.5 if weight.ndim > 1 else weight.data + 0.1 * noise"""
_SAVED = "model = transformers.AutoModelForCausalLM.from_pretrained({name!r}, dtype=torch.float32).eval()"
_DERIVED = ("model_type", "transformers_version", "dtype", "architectures", "_name_or_path")


def model_source(case: Case) -> tuple[str, dict[str, str]]:
    """Lines that bind `model`, and the versions here. There are none for a factory or for remote code."""
    if is_factory(case.model) or case.trust_remote_code or case.quantization:
        return "", versions()
    if not is_seeded(case.model):
        return _SAVED.format(name=case.model), versions()
    config = getattr(load_skeleton(case.model, False), "config")  # noqa: B009 - it is None only for a factory
    usual = type(config)().to_dict()
    fields = {
        name: x for name, x in config.to_dict().items() if name not in _DERIVED and usual.get(name) != x
    }
    fields = {
        name: x for name, x in fields.items() if not isinstance(getattr(type(config), name, None), property)
    }
    return _SEEDED.format(kind=config.model_type, fields=pformat(fields, compact=True, width=110)), versions()


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("transformers", "torch")}


def tiny_models() -> tuple[list[str], dict[str, str]]:
    """Every architecture that may be built small, and the versions here."""
    return [TINY_PREFIX + name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES], versions()
