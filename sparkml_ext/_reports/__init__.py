"""Reports: the metrics that follow from a tally, and how they are shown. They need no Spark.

report                                   what all reports do
classification, regression, multilabel   each kind
classification_metrics                   its metrics by name, which rest on
outcomes, curves                         counts by class, and by threshold
"""
