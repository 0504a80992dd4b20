"""Runs an architecture that has no native model through its class in transformers.

Nothing else imports transformers, and this package is imported only for such a model.
"""
