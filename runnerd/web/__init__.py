"""All that runnerd shows in a browser.

`rendering` fills in the pages in `templates/`, and `charts` draws their charts. Neither loads
anything from another host.
"""
