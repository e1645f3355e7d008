"""Reading workflow files, to tell offline where their jobs would run."""
