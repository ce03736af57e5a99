"""The recording format, which docs/formats.md specifies."""
