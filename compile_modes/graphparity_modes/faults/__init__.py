"""Faults and harmless changes that `audit` injects. The comparator and the workloads know nothing of them."""
