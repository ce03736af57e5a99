"""The benchmark suite. Run it from the checkout with `python -m benchmarks`."""
