"""The config file: finding it, its models, and errors that name the key at fault.

`locate` finds and reads the file. `load` validates it into a `settings.Config`, a tree of frozen
pydantic models with a module or package for each section, such as `github`, `backends` and `pools`.
Each built-in scheduler has a package for its own keys, and `plugins` adds those of other
schedulers. All problems are reported at once, so that a new user does not have to find them one by
one. `digest` tells whether a changed config still fits the allocations that exist.

`locate` does not import pydantic, so that `runnerd status` starts fast.
"""
