"""The parts of the cache stage."""
