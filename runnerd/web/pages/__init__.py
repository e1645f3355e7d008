"""What each page of the dashboard shows.

A page is a function from a `View` and the request's `Query` to a `Page`, which names a template and
its values. These functions run in a thread, so they may read files, but must not change the view.
"""
