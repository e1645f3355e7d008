"""One-job GitHub Actions runners on Slurm clusters and shared machines."""

__version__ = "0.1.0"
