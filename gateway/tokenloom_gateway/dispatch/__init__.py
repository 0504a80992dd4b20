"""The way to the model workers: who lives, what waits, and who owns each attempt."""
