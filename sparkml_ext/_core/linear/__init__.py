"""Linear models. docs/linear-models.md states the objectives and explains the method.

Weights are (columns + 1, outputs), in the scaled blocks' units. The last row is the intercept.

recipe    the params and the data's statistics, turned into a problem in those units
epoch     compiled mini-batch steps through one partition
sums      the loss, gradient and curvature of one partition
hessian   the matrix of second derivatives, from a sample of the rows
shrinkage the default penalty on the indicators of categories
memory    what a stream keeps of the rows that have passed
model     the fitted model, in the input's units
"""
