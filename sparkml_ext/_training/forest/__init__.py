"""Training a forest. docs/forest-algorithm.md explains the whole.

fit         shares the work of a grid of forests
binner      turns batches into binned rows
binned      runs it, and chooses between the two ways below
whole_trees when the binned rows fit one task: each task grows whole trees
rounds      otherwise: large nodes are split from merged histograms, a level at a time,
subtrees    and the rows of small nodes are sent to one task each, which finishes them
placement   finds the node that each row has reached
assess      out-of-bag reports
"""
