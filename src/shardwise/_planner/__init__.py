"""`sw.auto_shard`: choosing the placements, the ZeRO stage and what to recompute.

job         the training step to plan, and dry runs of it that leave its model as it was
dimensions  which dimensions of the parameters and inputs the ops' rules tie together
strategy    a candidate: the dimensions that each mesh axis splits
screening   a closed form of a candidate's cost, to rank thousands of them
search      the candidates, and the choice among the best by dry runs
plan        the public face
shapes      for `shardwise plan --search`, the mesh of a script that has placements of its own
"""
