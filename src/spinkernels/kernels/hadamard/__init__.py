"""The Hadamard transform, (B ⊗ H)·x, along rows or down columns.

Every form does the same operations in the same order: the scale, then H's butterflies from the
lowest index bit to the highest, then B. A result's bits therefore do not depend on the layout.
"""
