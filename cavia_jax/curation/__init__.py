"""Builds training clips by rendering 3D assets and by estimating the cameras of videos."""
