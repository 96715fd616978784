"""Predictors in other systems' formats. docs/deployment.md says what each can express.

graph          builds an ONNX graph
onnx           any predictor as such a graph
mllib          any predictor as the files that MLlib saves
mllib_trees    forests to and from MLlib's table of nodes
"""
