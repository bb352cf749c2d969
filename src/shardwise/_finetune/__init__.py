"""What `shardwise finetune` and `shardwise generate` do, once their flags are read.

examples    the data files, as labelled tokens
batches     the validation split, packing, and the rows of each step
memory      what a step needs, and what the machines have
output      the folder that a run writes
trainer     a model's training step
common      what both commands do
finetune    a run from start to end
generate    an answer to one prompt
"""
