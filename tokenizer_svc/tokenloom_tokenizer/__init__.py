"""The tokenizer worker: text in, left-padded token ids out."""
