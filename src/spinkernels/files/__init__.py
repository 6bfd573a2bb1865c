"""Applying an op to a file of any size. This serves the command line, and is not public API.

A format's reader gives `Contents`, whose tensors stay on disk. `transform` pairs each with a `Job`
to make a `Draft`, and a format's writer lays the draft out and has it filled, tile by tile.
"""
