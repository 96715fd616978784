"""Training a network by parameter averaging. docs/networks.md explains the whole.

preparation  the survey and the statistics
outliers     the rows that would dominate the scaling
validation   the rows held out by hash
shards       the rows, dealt out to workers and rounds
averaging    an epoch of rounds
fit          epochs until training no longer gains, and the refit of a small input
"""
