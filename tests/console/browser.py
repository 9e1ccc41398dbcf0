"""Debian's Chromium, and a tab that notes everything that a page should never do."""

import os
import re
import shutil
from pathlib import Path
from urllib.parse import quote

from playwright.sync_api import expect

SCREENS = Path(os.environ["CONSOLE_WORK"]) / "screens"
FLAGS = [
    "--disable-background-networking",
    "--disable-gpu",
    "--no-proxy-server",
    # No name is ever looked up. Those under .test stand for other sites.
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=30_000)


def launch(playwright):
    program = shutil.which("chromium")
    assert program, "Debian's package chromium is missing"
    return playwright.chromium.launch(executable_path=program, args=FLAGS)


def place(*names):
    return "/".join(["tenants", *(quote(name, safe="") for name in names)])


class Tab:
    """`expected` has the statuses of the refusals that a test brings about, and 0 for no answer."""

    def __init__(self, browser, origin, **options):
        self.origin = origin if "://" in origin else f"http://{origin}"
        defaults = {"viewport": {"width": 1360, "height": 860}, "timezone_id": "UTC"}
        self.context = browser.new_context(**(defaults | options))
        self.page = self.context.new_page()
        self.requests, self.faults, self.expected = [], [], set()
        self.page.on("request", self.note_request)
        self.page.on("console", self.note_message)
        self.page.on("pageerror", lambda error: self.faults.append(f"uncaught: {error}"))
        self.page.on("dialog", lambda it: self.faults.append(f"ran: {it.message}") or it.dismiss())

    def note_request(self, request):
        self.requests.append(request)
        if not request.url.startswith(f"{self.origin}/"):
            self.faults.append(f"a request to another origin: {request.url}")

    def note_message(self, message):
        """Chromium reports violations of the content security policy here too."""
        failed = re.match(r"Failed to load resource: (?:net::|.* status of (\d+))", message.text)
        is_expected = failed and int(failed[1] or 0) in self.expected
        if message.type in ("error", "warning") and not is_expected:
            self.faults.append(f"{message.text} ({message.location['url']})")

    def go(self, address=""):
        self.page.goto(f"{self.origin}/#/{address}")
        return self

    def sign_in(self, token):
        self.expected.add(401)
        self.page.get_by_label("Token").fill(token)
        self.press("Sign in")

    def press(self, label, within=None):
        (within or self.page).get_by_role("button", name=label, exact=True).click()

    def follow(self, label):
        self.page.get_by_role("main").get_by_role("link", name=label, exact=True).click()

    def agree(self, label):
        self.press(label, self.dialog)
        expect(self.dialog).to_have_count(0)

    @property
    def dialog(self):
        return self.page.get_by_role("dialog")

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def rows(self, table):
        return self.page.get_by_role("table", name=table, exact=True).locator("tbody tr")

    def names(self, table):
        return self.rows(table).locator("td:first-child .name")

    def changes(self):
        return [f"{it.method} {it.url}" for it in self.requests if it.method != "GET"]

    def snap(self, name):
        self.page.screenshot(path=SCREENS / f"{name}.png", full_page=True)
        spill = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
        assert self.page.evaluate(f"() => {spill}") == 0, f"{name} is wider than the window"
