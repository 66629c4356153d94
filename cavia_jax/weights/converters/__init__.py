"""Conversion between model folders and PyTorch checkpoints, in both directions."""
