"""Turns videos into clips with estimated cameras."""
