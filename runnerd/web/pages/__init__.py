"""What each page of the dashboard shows.

A page is a function from a `View` and the request's `Query` to a `Page`, which names a template and
its values. These functions do not touch the view or the daemon, and run in a thread.
"""
