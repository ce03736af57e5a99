"""The parts of `encode`: its inputs, each kind of model, and what is taken from a run."""
