"""Renders 3D assets: an orbit of a static one, or synchronised views of an animated one."""
