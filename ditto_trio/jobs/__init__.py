"""Jobs: durable runs that start, wake and stop by themselves, on one machine or a fleet."""

from ._contracts import Dispatcher, DrivenRun, JobError, JobInfo, JobState, JobStatus, Schedule, Ticket
from ._job import Job
from ._queue import JobQueue

__all__ = [
    "Dispatcher",
    "DrivenRun",
    "Job",
    "JobError",
    "JobInfo",
    "JobQueue",
    "JobState",
    "JobStatus",
    "Schedule",
    "Ticket",
]
