"""The gate: every check that a project's config lists, and one exit code for them all."""
