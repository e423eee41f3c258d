"""Per-example gradients from one backward pass over a batch.

`graph` reads the autograd graph and `routes` finds the operations through which each parameter
enters it. `rules` has one formula for each kind of operation, `probe` checks numerically that the
formulas apply, and `engine` runs the passes, with a general path for what is left.
"""
