"""The daemon's one connection to each machine, and its end of the relay."""
