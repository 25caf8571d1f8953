"""The torch side of `invariance`."""
