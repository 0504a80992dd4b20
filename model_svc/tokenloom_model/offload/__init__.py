"""Copies of cached blocks outside the KV cache: in the host's memory, and on disk."""
