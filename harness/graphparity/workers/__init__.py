"""Runners live in worker processes, so that a crash or a hang becomes a verdict.

parent ── nursery (imports torch once) ── keeper (one a worker) ── worker (its own process group)
"""
