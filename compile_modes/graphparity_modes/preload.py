"""Imported once in the nursery, so that each forked worker starts at once. It must compute nothing."""

from importlib import import_module

for _name in (
    "graphparity_modes.runner",
    "graphparity_modes.oracle",
    "graphparity_modes.compiled",
    "graphparity_modes.fingerprint",
    "transformers.modeling_utils",
    "transformers.modeling_layers",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
):
    import_module(_name)
