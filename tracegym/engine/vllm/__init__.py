"""Samples on vLLM servers, starts one when asked, and gives it the weights under training.

A stage calls `check_settings` and `check_machine` early, samples inside `served`, and trains inside
`publishing`.
"""
