"""Trace files: record one side on one machine, and compare two of them on another."""
