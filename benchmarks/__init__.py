"""Our kernels beside their peers. `python -m benchmarks` rewrites docs/performance.md."""
