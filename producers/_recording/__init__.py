"""The recording format, which docs/producers.md specifies."""
