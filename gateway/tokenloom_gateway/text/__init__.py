"""Text to token ids, through the tokenizer worker, and token ids back to text."""
