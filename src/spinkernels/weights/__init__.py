"""Quantised weights in NumPy: their rotation, their rounding and their packed form."""
