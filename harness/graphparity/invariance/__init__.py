"""One side against itself: its numbers should not depend on how its requests are arranged."""
