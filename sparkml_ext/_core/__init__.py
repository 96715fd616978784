"""Arrays only: nothing here imports PySpark.

features/                 from Arrow batches to matrices and labels
tree/, linear/, neural/   the three families: each has a `recipe`, and a Predictor
optim/, metrics/          losses and steps; tallies of labels and predictions
predictor                 what a fitted model is
runner, local_runner      what an algorithm may ask of a cluster, and a stand-in for one
cancellation              how a pass on the driver learns of a cancelled job group
storage, directories      a predictor as checked chunks of bytes, and those as files
formats, records          every stored key; dataclasses as JSON and arrays under those keys
jit, kernel_cache         compiling
arrays, hashing, errors   small things that all of these use
"""
