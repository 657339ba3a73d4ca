"""Runs a network over a prefix tree of tokens. The sampler and the trainers share it.

`branching.use_trees` prepares a network, and each pass is then given an `attention.TreeLayout`.
Attention is computed by `blocks` or `flash`, and recurrent layers by `delta` over `chunks`.
"""
