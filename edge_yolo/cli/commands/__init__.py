"""Command NAME is the function `command` in NAME.py, and its docstring is its help.

All are imported for --help, so they import NumPy and anything heavier inside the function.
"""
