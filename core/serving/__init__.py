"""From raw inputs to answers in their users' terms. Training and scoring prepare their samples with the same code.

A copy lies in each registered version, so this imports neither PyTorch nor the rest of slimgate.
"""
