"""Whisper: the model, and the runner that spreads its encoder over steps."""
