"""The HTTP server of `slimgate serve`. It imports no PyTorch, so that it runs in the small image."""
