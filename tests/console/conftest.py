import os

import pytest
from browser import Tab, launch
from deployments import Deployment
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="session")
def chromium():
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def visit(chromium):
    """Opens tabs, and fails the test for anything that went wrong in them."""
    tabs = []

    def open_tab(origin, address="", **options):
        tabs.append(Tab(chromium, origin, **options))
        return tabs[-1].go(address)

    yield open_tab
    for tab in tabs:
        tab.context.close()
    assert [fault for tab in tabs for fault in tab.faults] == []


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """A module starts its own servers in it."""
    with Deployment(os.environ["SERVER_BINARY"], tmp_path_factory.mktemp("servers")) as it:
        try:
            yield it
        finally:
            print(it.last_words())
