"""The kernel language: Python that runs once over symbolic vectors and emits LLVM IR."""
