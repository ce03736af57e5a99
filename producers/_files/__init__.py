"""Finding and decoding files."""
