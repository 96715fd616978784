"""Every family on every shape of input, beside its peers and the floor.

shapes      the inputs
contenders  the estimators
timing      runs them, and stops a peer that has clearly lost
rows        what is timed on each shape
whole_jobs  streams and cold starts
page        the table and the chart in docs/
"""
