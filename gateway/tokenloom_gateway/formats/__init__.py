"""Structured output: a request's json_schema or regex, checked and made a grammar."""
