"""The Hadamard transform, (B ⊗ H)·x, along rows or down columns.

Every form does the same operations in the same order: the scale, then H's butterflies in the
order of `Transform.stages`, then B. A result's bits therefore do not depend on the layout.
"""
