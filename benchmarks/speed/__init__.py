"""Times this package against diffusers' SVD with Cavia's attention: python -m benchmarks.speed"""
