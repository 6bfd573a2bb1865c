"""Kernels for devices that have no Python: object files, C headers and ExecuTorch operators."""

from .bundle import export_kernel

__all__ = ["export_kernel"]
