"""From the bytes that a caller sends to mono samples at 16 kHz."""
