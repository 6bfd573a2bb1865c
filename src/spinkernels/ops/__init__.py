"""The public functions: they check arguments, reduce them to one problem, and launch it."""
