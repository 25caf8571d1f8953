"""Devices, memory, precision switches, process groups, and torch's private APIs."""
