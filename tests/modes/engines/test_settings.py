"""Each flag in which two servers differ needs a feature of its own."""

import pytest

from graphparity.judges.evidence import changed_settings, contrast
from graphparity.judges.run import Waiver
from graphparity_modes.engines.servers.part import Server

OFF = {"compilation": False, "speculation": False, "flash attention": False, "KV cache": "f16"}


def doubts(reference, candidate, used):
    ours, theirs = (
        Server(launch=f"serve net {flags}").compared_settings() for flags in (reference, candidate)
    )
    said = contrast(OFF, OFF | used, Waiver(False, "waive it"), changed_settings(ours, theirs))
    return tuple(doubt.text for doubt in said.doubts)


@pytest.mark.parametrize(
    ("reference", "candidate", "used"),
    [
        ("--enforce-eager", "--gpu-memory-utilization=0.5 --port {port}", {"compilation": True}),
        ("--enforce-eager --plugin 1", "--plugin=1 -O3", {"compilation": True}),
        ("-fa off -t 2", "--flash-attn on -ctk q8_0", {"flash attention": True, "KV cache": "q8_0"}),
        ("", '--speculative-config \'{"method": "ngram"}\' -fa off', {"speculation": True}),
        ("", "--a-plugins-only-flag", {"compilation": True}),
    ],
)
def test_flags_with_their_features_are_proved(reference, candidate, used):
    assert doubts(reference, candidate, used) == ()


@pytest.mark.parametrize(
    ("reference", "candidate", "used", "name"),
    [
        (
            "--enforce-eager",
            "-cc.pass_config.fuse_norm_quant=1",
            {"compilation": True},
            "-cc.pass_config.fuse_norm_quant",
        ),
        ("--enforce-eager", "--fused-log-softmax", {"compilation": True}, "--fused-log-softmax"),
        (
            "--enforce-eager",
            "--additional-config '{\"tp\": 2}'",
            {"compilation": True},
            "--additional-config.tp",
        ),
        ("--enforce-eager", "-cc.cudagraph_mode=FULL", {"compilation": True}, "-cc.cudagraph_mode"),
        ("--enforce-eager", "--spec-method ngram", {"speculation": True}, "--enforce-eager"),
        ("-fa off", "-fa on -ctk q8_0", {"flash attention": True}, "-ctk"),
        ("-fa off -ub 1", "-fa on -ub 64", {"flash attention": True}, "-ub"),
    ],
)
def test_a_flag_without_its_feature_is_named(reference, candidate, used, name):
    (doubt,) = doubts(reference, candidate, used)
    assert f"no evidence that {name} took effect" in doubt
