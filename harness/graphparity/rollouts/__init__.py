"""`score`: an RL run's recorded log-probabilities, judged against the oracle."""
