"""Dense networks in float32. docs/networks.md explains how they are trained.

recipe     the params, and the untrained network that follows from them and the data
layers     the shape of a network, and the passes forward and back
optimizer  the compiled update rules, and the state that workers average
visits     how row weights turn into the visits of an epoch
worker     one worker's mini-batch steps between two averages
model      the fitted network
"""
