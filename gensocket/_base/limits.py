"""Bounds on what a stream accepts, set well above real use."""

MAX_BATCH_BYTES = 16 * 2**30
MAX_NESTING = 32
MAX_VALUES = 2_000_000
MAX_TRAINERS = 128
MAX_SLOTS = 64
