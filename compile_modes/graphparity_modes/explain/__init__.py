"""The parts of `explain` that touch torch: watching a model from inside, and taking the compiler apart."""
