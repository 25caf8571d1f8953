"""Capture and replay of a tensor function. Only the recorder differs by device."""
