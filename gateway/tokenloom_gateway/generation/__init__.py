"""Generating and scoring text: from a request to rows, and from their tokens to text."""
