"""Built-in producers, one per module. Import them as `gensocket.producers.<name>`."""
