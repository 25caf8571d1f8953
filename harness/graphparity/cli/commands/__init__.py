"""One module for each command: `run(arguments) -> exit code`, and `configure(parser)` if it takes any."""
