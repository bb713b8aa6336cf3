"""The places where a server can keep its jobs: SQLite, or PostgreSQL with a folder or a bucket."""

import atexit
import os
import shutil
from contextlib import ExitStack, contextmanager
from functools import cache

import pytest

from tests.postgres import postgres
from tests.s3_server import MISSING, S3Server
from tests.support import files_below


@cache
def database_server():
    """One for each process."""
    atexit.register((stack := ExitStack()).close)
    return stack.enter_context(postgres())


class Place:
    def __init__(self, folder, database=None, s3=None):
        self.folder, self.s3 = folder, s3
        self.options = {"jobs_dir": s3.uri("jobs") if s3 else folder}
        self.options |= {"jobs_database": database} if database else {}
        self.flags = [f"--{key.replace('_', '-')}={value}" for key, value in self.options.items()]

    def files(self):
        """The id and the name of each file of a job, apart from the copies of records."""
        if self.s3:
            found = [tuple(key.split("/")[1:]) for key in self.s3.keys("jobs/")]
        else:
            found = [path.relative_to(self.folder).parts[:2] for path in files_below(self.folder)]
            found = [parts for parts in found if len(parts) == 2]
        return {each for each in found if each[0] != "jobs.database" and each[1] != "job.json"}

    def names(self):
        return {name for _, name in self.files()}


@contextmanager
def place(kind, folder):
    """`kind` is sqlite, postgres or s3. Servers that start meanwhile find that bucket."""
    database = kind != "sqlite" and database_server().new_database()
    if kind != "s3":
        yield Place(folder / "jobs", database)
        return
    if not shutil.which("minio"):
        pytest.skip(MISSING)
    (folder / "s3").mkdir()
    with S3Server(folder / "s3") as s3, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in s3.environment.items():
            patch.setenv(name, value)
        s3.new_bucket()
        yield Place(folder / "jobs", database, s3)
