"""Structured output: JSON schemas and regexes, as grammars for llguidance."""
