"""Holds the jobs to `--jobs-max-mb`: those in the database, and what this server is writing."""

from __future__ import annotations

from ...handlers.errors import StoreFull, TooLarge
from .record import LEAST_BYTES, STATUSES, UNFINISHED, JobRecord

QUOTA_IS_FULL = "The server's jobs fill `--jobs-max-mb`. DELETE those whose results you have."


class Quota:
    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self._stored, self._has_results = most_bytes, 0, False
        self._growing: set[JobRecord] = set()
        self._overdrawn: JobRecord | None = None
        """The one job of this server's that may take the total past `most_bytes`."""

    @property
    def used(self) -> int:
        return self._stored + sum(job.counts_for - job.counted for job in self._growing)

    @property
    def waits_for_room(self) -> bool:
        """Whether it is overdrawn, and results that will go have a part in that."""
        return self.used > self.most_bytes and self._has_results

    def learn(self, tallies: dict[str, dict[str, int]]) -> None:
        ends = [status for status in STATUSES if status not in UNFINISHED]
        self._stored = sum(each["bytes"] for each in tallies.values())
        self._has_results = any(each[end] for each in tallies.values() for end in ends)

    def follow(self, job: JobRecord) -> None:
        """Counts what a job has beyond its row, until `forget`."""
        self._growing.add(job)

    def forget(self, job: JobRecord) -> None:
        self._growing.discard(job)
        self._overdrawn = None if self._overdrawn is job else self._overdrawn

    def wrote(self, job: JobRecord, counted: int) -> None:
        """Its row now counts for so many bytes."""
        self._stored += counted - job.counted
        job.counted = counted

    def is_tight(self, size: int) -> bool:
        """Whether a new job of this size might be refused."""
        return self.used + max(size, LEAST_BYTES) > self.most_bytes

    def check_room(self, job: JobRecord, size: int) -> None:
        """For a new job whose request has `size` bytes."""
        if size > self.most_bytes:
            raise TooLarge(
                f"The request has {size:,} bytes, and the server keeps {self.most_bytes:,} of jobs "
                "in all. Split it, or raise `--jobs-max-mb`."
            )
        if self.used - job.counts_for + max(size, LEAST_BYTES) > self.most_bytes:
            raise StoreFull(
                f"The server's jobs take {self.used >> 20:,} of their {self.most_bytes >> 20:,} "
                "MiB. DELETE the jobs whose results you have, wait for them to expire, or raise "
                "`--jobs-max-mb`."
            )

    async def reserve(self, job: JobRecord, least: int, most: int, is_whole: bool) -> int:
        """Counts bytes that a running job is about to write, and returns how many it may.

        Waiting uploads may fill the quota. So that they cannot block each other, one job at a time
        may overdraw it. No job grows past the whole quota, except by a reply in one piece.
        """
        own = least if is_whole else self.most_bytes - job.size
        if least > own:
            raise TooLarge(
                f"The job needs more than the {self.most_bytes >> 20:,} MiB that the server keeps "
                "for all jobs. Ask for a smaller `max_side`, send a shorter clip, or raise "
                "`--jobs-max-mb`."
            )
        free = max(0, self.most_bytes - self.used) + job.counts_for - job.size
        if least > free:
            if self._overdrawn is not job and (self._overdrawn or self.waits_for_room):
                raise StoreFull(QUOTA_IS_FULL)
            self._overdrawn, free = job, own
        size = min(max(least, most), free, own)
        job.size += size
        return size
