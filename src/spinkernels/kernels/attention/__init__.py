"""Causal attention over a cache of keys and values, with a running softmax (Dao et al., 2022).

`pages` says how the cache lies and writes it, `blocks` adds one page to a softmax, and `tiles` has
the loops around that. A token's bits do not depend on what it is batched with, nor on the threads.
"""
