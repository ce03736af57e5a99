"""The parts of mix and replay."""
