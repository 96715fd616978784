"""Learning from one batch after another. docs/streaming.md explains the whole.

knowledge      the state of a stream, and what a learning method is given and returns
learn          one batch: score it, then learn from it
context        the features, classes and statistics, which grow with the stream
sampling       the bounded sample of rows that a stream retains
leverage       the rows that the sample prefers
outliers       the rows that a stream leaves out
initial        how initialModel stands for the rows that it was fitted on
linear         how a linear model learns, with the arithmetic in `quadratics`
network        how a network learns
classic        how MLlib's streaming algorithms learn
store          the records, which `writer` keeps so that each batch counts once
contract       what a restart may not change
lease          keeps a second writer out
follower       scores with the latest record
"""
