"""Basics that know nothing of batches or streams."""
