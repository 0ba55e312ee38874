"""The maths verifier: find the final answer, compare it exactly in this process, and leave the rest to sympy."""
