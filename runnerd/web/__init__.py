"""All that runnerd shows in a browser: the dashboard, and the page that `usage --html` writes.

The dashboard is a process of its own. `server` has its routes, `address` its socket, and `access`
decides who may use it. `data/` keeps a current view of the daemon's status and records, `pages/`
works out what each page shows of that view, and `orders` passes an operator's orders to the daemon.

`rendering` fills in the files of `templates/`, and `charts` draws the charts. Every page is whole
without a script, and loads nothing from another host. `static/dashboard.js` keeps it up to date.
"""
