"""The code that runs in a program's own interpreter, where hotseat may not be installed.

It uses only the standard library and relative imports, and runs on Python 3.9 and later.
"""
