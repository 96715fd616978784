"""The only code that knows RDDs, broadcasts or Spark Connect.

columns, fields          the user's columns, cast to the fields of a batch
runner, jobs             what the two runners share, and the choice between them:
rdd, memory              that of classic Spark, with arrow_batches and cancellation,
frames, artifacts        and that of Spark Connect
worker, guard            what runs around our code in a Python worker
interpreter              which Python a local worker runs
scoring, expressions     outputs from a UDF, or from SQL alone
evaluation               the pass of an evaluator
files, scratch           saved and temporary directories, by hadoop_files or connect_files
points, records, streams   RDDs and DStreams as input
"""
