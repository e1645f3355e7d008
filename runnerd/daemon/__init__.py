"""The wiring: facts come in, the planner decides, actions go out."""
