"""Streams that start when a job needs them. Importing this loads neither Hydra nor omegaconf."""
