"""Reads users' prompts from files."""
