"""The modules of the `python` guest. They require only Python 3.8 or later and its standard library."""
