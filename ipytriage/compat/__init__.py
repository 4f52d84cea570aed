"""Every use of a private part of CPython, IPython, ipykernel, torch or another library.

Each module checks the parts that it needs with `checks`, and has a `self_test` that exercises them.
"""
