"""What runs in the sandbox, where only this package and the standard library can be imported."""
