"""What the two models' pipelines share."""
