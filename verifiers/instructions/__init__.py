"""Instruction following: the 25 kinds of constraint in IFEval (Zhou et al. 2023)."""
