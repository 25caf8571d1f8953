"""Runs the gate's cases side by side: in jobs on this machine, or on a Ray cluster."""
