"""Quantised weights in NumPy: their rotation, GPTQ, and their packed form."""
