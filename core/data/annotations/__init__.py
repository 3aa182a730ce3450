"""Photos with their boxes or masks, as people keep them on disk."""
