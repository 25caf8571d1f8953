"""Runners live in worker processes, so that a crash or a hang becomes a verdict.

parent ── fork server (imports torch once) ── supervisor (one a worker) ── worker (its own process group)
"""
