"""The code verifier: find the program, and run it against tests that it can neither see nor sway."""
