"""Runs a command or a Python function as a cluster on this machine.

The folder is not called `launch`, because that would hide the function `strategy_utils.launch`.
"""
