"""Builds and reads data sets and synthetic scenes, and packs them into batches of V views."""
