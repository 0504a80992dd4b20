"""Metrics, traces and log fields. The libraries that export them load only when asked for."""
