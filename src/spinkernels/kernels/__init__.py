"""The arithmetic, on rows of vectors. Kernels check no arguments."""
