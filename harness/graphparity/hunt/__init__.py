"""`graphparity hunt`: searches models and settings for a mismatch, and reports each cause once."""
