"""The config file: finding it, its models, and readable errors.

`locate` needs the standard library alone, so that `runnerd status` starts fast.
"""
