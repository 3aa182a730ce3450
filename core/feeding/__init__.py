"""Batches for a model in PyTorch: how many, of what, and what the model makes of them."""
