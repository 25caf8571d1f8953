"""Builds workloads, from users' prompts or generated shapes, and measures what they covered."""
