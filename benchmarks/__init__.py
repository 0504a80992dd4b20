"""Tokenloom beside other engines. docs/benchmark.md has the method and the figures."""
