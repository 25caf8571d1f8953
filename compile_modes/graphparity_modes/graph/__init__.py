"""The `graph` mode: capture and replay of the step function. Only the recorder differs by device."""
