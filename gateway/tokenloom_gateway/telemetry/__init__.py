"""Metrics, spans and a log line for each call and request. It imports no other stage."""
