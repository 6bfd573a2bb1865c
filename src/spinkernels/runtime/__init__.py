"""Compiling, loading and calling kernels, on one thread or several. It knows no op."""
