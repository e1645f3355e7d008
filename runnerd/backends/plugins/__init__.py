"""Schedulers that other packages add, through the entry point group `runnerd.schedulers`.

Such a package imports `runnerd.plugin`, and describes itself with a `description.Plugin`. `loading`
imports it only if a config names its type, or for `runnerd init`.

A plug-in's mistake must not stop the daemon or another backend. So all calls into one go through
`guard.Guard`, which turns an exception or a wrong kind of answer into one message that names the
package. `dialects`, `settings`, `checks` and `interviews` each wrap one part of a plug-in in that
way, and have a substitute for that part of a plug-in that cannot be loaded.
"""
