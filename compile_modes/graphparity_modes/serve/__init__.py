"""`serve`: a small scheduler over a paged cache, which shows the model what a server would."""
