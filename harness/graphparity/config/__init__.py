"""`graphparity.toml`, or `[tool.graphparity]` in `pyproject.toml`: the cases that a project keeps."""
