"""The distributed algorithms. They see a runner and frozen settings, never Spark or Params.

reading                    the first pass of every fit
forest/, linear/, neural/  each has `fit`: from that pass and a grid of settings to predictors
stream/                    one batch after another
grids                      which members of a grid can share work
judging, permutation       metrics without a DataFrame, and the importances made of them
"""
