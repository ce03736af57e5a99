"""What `chat` and `language_model` are made of."""
