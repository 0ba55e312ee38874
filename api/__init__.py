"""longthink: one recipe file takes a language model and raw problems to a trained, evaluated reasoning model.

The public API is what each sub-package exports, as in `from longthink.flows import run_recipe`.
"""
