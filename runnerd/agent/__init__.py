"""What runs on other machines: the relay, and the agent inside each allocation.

This package is shipped as source and runs on Python 3.6 with the standard library alone.
It is installed there under another name, so its own imports are relative.
"""
