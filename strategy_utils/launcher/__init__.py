"""A cluster on this machine, for a command or for a Python function.

The folder is not called `launch`, because that would hide the function `strategy_utils.launch`.
"""
