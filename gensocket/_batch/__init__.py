"""What a batch is: its samples, its layout in memory, and how it is shown."""
