"""The `patch` mode: a user's function changes the candidate's model."""
