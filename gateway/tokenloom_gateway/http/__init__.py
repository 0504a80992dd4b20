"""The OpenAI-compatible HTTP port. Import it only when that port is asked for."""
