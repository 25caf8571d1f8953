"""Derives other inputs from the user's, to find one that triggers a fault."""
