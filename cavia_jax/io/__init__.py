"""File input and output: images, video, output directories, JSON, pickles and hub models."""
