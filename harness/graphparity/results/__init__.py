"""What a check found: the one place that derives a verdict, and the result as text and as a command."""
