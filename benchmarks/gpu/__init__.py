"""The GPU check: `python -m benchmarks.gpu`."""
