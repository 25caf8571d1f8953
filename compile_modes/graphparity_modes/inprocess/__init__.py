"""The small engine that every in-process mode shares: one step function, its cache, a loop and a runner."""
