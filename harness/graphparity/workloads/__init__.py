"""What to run: the workload itself, where it comes from, and what it reached."""
