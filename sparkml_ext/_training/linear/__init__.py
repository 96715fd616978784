"""Training a linear model. docs/linear-models.md explains the whole.

fit            a start from an epoch of local SGD, then steps on exact gradients
least_squares  the optimum from the first pass alone
objective      the passes over the rows
solve          the loop of steps, and when it ends
verification   the checks that it has ended at the optimum
classic        MLlib's loop of one job a step
"""
