"""Any other implementation of a model: a function, a decoder or an engine."""
