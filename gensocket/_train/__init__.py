"""The trainer behind `python -m gensocket.train`."""
