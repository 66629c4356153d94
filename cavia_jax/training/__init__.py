"""The trainer, which knows no model: its config, step, loop, checkpoints and planning."""
