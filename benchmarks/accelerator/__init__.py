"""Checks and times one GPU or TPU, with nothing to download: make accelerator-check"""
