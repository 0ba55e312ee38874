"""Runs under vLLM's interpreter, which need not have longthink, so nothing here imports from it."""
