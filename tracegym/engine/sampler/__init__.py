"""Samples replies from a Hugging Face network in this process, many at once.

Others import `model.HFModel`. It hands each request to the `scheduler`, whose thread advances all
waiting replies with the `tree_decoder`, or with the `padded_decoder` where a network cannot branch.
"""
