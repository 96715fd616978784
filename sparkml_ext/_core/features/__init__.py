"""From Arrow batches to numeric matrices and labels.

columns, schema, matrix   a feature column, all of them, and the matrix that they become
labels, levels, faults    classes, categories, and rows that cannot be used
nominal                   which features that metadata marks as nominal hold codes
survey, dataset           the first pass of a fit, and what it finds
moments, scaling, onehot  what gradient methods do to features,
encoder                   and the blocks that result
matching, compatibility   scoring input that is spelled, typed or indexed unlike training's
single, tables, times     the same matrix from Python values, without Spark
"""
