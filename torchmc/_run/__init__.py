"""The one loop of every driver: seed, limits, progress, checkpoint and warnings."""

from torchmc._run.budget import Budget
from torchmc._run.job import Job
from torchmc._run.loop import Loop
from torchmc._run.progress import Status

__all__ = ["Budget", "Job", "Loop", "Status"]
