"""The real Hugging Face Hub, for the tests that can do without it."""

import pytest

from pixserve.archiver import remote
from pixserve.archiver.download import DownloadError


def fetch_or_skip(address):
    try:
        return remote.fetch(address)
    except DownloadError as error:
        pytest.skip(f"the Hugging Face Hub cannot be reached: {error}")
