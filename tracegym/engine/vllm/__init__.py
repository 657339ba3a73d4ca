"""Samples on vLLM servers, starts one when asked, and gives it the weights under training."""
