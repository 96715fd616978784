"""What linear models, networks and streams share.

losses    each loss with its slope and curvature, compiled once for all
sums      arrays that add up across partitions
spectrum  a Hessian, and the directions that its precision resolves
newton    the minimum of a quadratic plus an L1 penalty
descent   Newton and L-BFGS steps with a line search, with or without an L1 penalty
classic   the Gradients and Updaters of `runMiniBatchSGD`
"""
