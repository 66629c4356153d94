"""Parameterisations, losses, guidance and samplers, as functions of any network."""
