"""Quantised safetensors checkpoints: one module for each `quant_method`, and what they share."""
