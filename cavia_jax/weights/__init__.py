"""Reading and writing model folders, and converting them from and to PyTorch checkpoints."""
