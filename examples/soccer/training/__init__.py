"""Clips, the training loop, scores and the demo."""
