"""Explains a mismatch: its smallest workload, the parts and module at fault, and a reproduction."""
