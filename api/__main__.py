"""`python -m longthink`, the same as the `longthink` command."""

import importlib
import sys

if __name__ == "__main__":
    sys.exit(importlib.import_module("longthink.cli").main())
