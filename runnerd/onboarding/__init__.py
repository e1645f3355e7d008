"""Writing a first config, and testing one: `runnerd init` and `runnerd check`."""
