"""Patches that export gets wrong, or cannot take."""

import torch


def other_path_when_exported(model):
    model.model.norm.register_forward_hook(
        lambda m, i, out: out * 1.01 if torch.compiler.is_exporting() else out
    )


def branch_on_a_value(model):
    model.model.norm.register_forward_hook(lambda m, i, out: out if out.abs().max() < 1e6 else out / 2)
