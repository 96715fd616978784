"""Decision trees on binned rows. docs/forest-algorithm.md explains the whole.

sample      the values from which thresholds are chosen
binning     values -> small integers
rows        binned rows, with duplicates grouped
fixed_point labels and weights as integers
label_statistics  sums over all rows, from which a fit's constants follow
bagging     which rows a tree sees
drawing     which columns a node sees
recipe      the params, turned into `rules` for the kernels
histogram   sums by column and bin
dense       how a node reads rows that have a byte for each column,
sparse      and rows that hold only what is not zero
layouts     which of the two suits the data
splitting   the best split of a histogram
categories  the order of a category's levels, and the guard against chance
class_lists the non-zero cells of a histogram of many levels and classes
grower      whole subtrees, from rows in one process
frontier    one level of many nodes, from histograms merged across processes
parcels     the rows of small nodes, packed for the task that finishes them
nodes       the layout of a tree, and how a row walks it
builder     writes nodes
editing     grafts, orders and prunes trees
forest      many trees, and their outputs
routes      a forest laid out for fast scoring
shapley     each feature's contribution to a row's output
leaf_statistics, spread   a regression's variances: of leaves, and of a row scored
bags, out_of_bag          the rows that each tree never drew: all, and a sample
shrinkage   smooths leaves by out-of-bag loss, and prunes flat subtrees
neighborhoods             a regression's quantiles
"""
