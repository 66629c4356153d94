"""Fits 3D Gaussians to a result's frames (the paper's appendix E.2)."""
