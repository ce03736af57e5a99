"""The reading side: everything behind `Consumer` and `peek`."""
