import os
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        (pytest.fail if os.environ.get("UDA_JAX_REQUIRE_BROWSER") else pytest.skip)("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def page(browser):
    """A tab with empty storage. The test fails if a page logs an error, opens a dialog or needs another file."""
    context, requests, complaints = browser.new_context(), [], []
    page = context.new_page()
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda complaint: complaints.append(complaint))
    yield page
    context.close()
    assert not complaints
    assert not [url for url in requests if not re.match(r"data:|blob:|file:.*\.html$", url)]
