"""What the gateway, the tokenizer worker and the model worker share."""
