from functools import cache

import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives the folder of a seeded model, which a test must copy before it changes it."""
    pytest.importorskip("transformers")
    from tests.hub.seeded import save

    folder = tmp_path_factory.mktemp("hub")
    return cache(lambda name: save(name, folder))
