"""PyTorch operators, modules and drop-in functions."""
