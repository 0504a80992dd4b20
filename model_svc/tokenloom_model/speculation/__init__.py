"""Guesses rows' next tokens, so that one step can confirm several."""
