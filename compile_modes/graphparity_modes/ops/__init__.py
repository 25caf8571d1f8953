"""The side of an op check that touches torch: it runs both callables, and the core compares what they did."""
