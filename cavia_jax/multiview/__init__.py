"""Cavia: an image and camera paths in, videos out."""
