"""Hadamard matrices: how each is built, and which one each convention uses. NumPy only."""
