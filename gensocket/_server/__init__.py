"""The serving side: a thread that makes batches, and one that talks to trainers."""
