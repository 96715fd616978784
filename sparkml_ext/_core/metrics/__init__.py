"""Summaries of labels and predictions, from which every metric follows.

A *tally* is made `of` a block of rows, never changes, and merges with others of its kind.

sketch          weights by value, for curves and quantiles
confusion       weights by pair of true and predicted class
classification  the confusion, and what scores add to it
regression      centred moments, and the distribution of the errors
multilabel      overlaps of sets
tasks           how each kind of tally is read from Arrow batches
groups          one tally for each group of rows: the state that partitions fill
"""
