"""Reads a GGUF file as a model: its config, its tokenizer, and where its tensors lie."""
