"""Every page of the manual works as it is written."""

import json
import shutil

import boto3
import pytest

from tests.manual.pages import PAGES, name_of, steps_of
from tests.manual.reader import Reader
from tests.sagemaker.conftest import cloud  # noqa: F401
from tests.viewer import needs_data
from tests.web.browser import CHROMIUM

IN_CI = {"docs/reference/http.md", "docs/recipes/upscale-a-folder.md", "docs/recipes/web-app.md"}


@needs_data
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=name_of(page), marks=[pytest.mark.slow] * (name_of(page) not in IN_CI)
        )
        for page in PAGES
        if steps_of(page)
    ],
)
def test_a_page_works_as_written(page, tmp_path, cloud):  # noqa: F811
    for words, program in ("npm pack", shutil.which("npm")), ("http.server", CHROMIUM):
        if words in page.read_text() and not program:
            pytest.skip(f"the program for `{words}` is not on PATH")
    trust = {"Statement": [{"Principal": {"Service": "sagemaker.amazonaws.com"}}]}
    boto3.client("iam").create_role(RoleName="MyRole", AssumeRolePolicyDocument=json.dumps(trust))
    reader = Reader(tmp_path)
    with reader.servers:
        reader.follow_page(page)
