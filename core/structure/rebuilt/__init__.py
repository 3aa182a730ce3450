"""Speech models and encoder-decoders in one set of plain layers.

Their library's classes cannot be cut, and each would need an exporter of its own. Every run compares the rebuilt
teacher with that library.
"""
