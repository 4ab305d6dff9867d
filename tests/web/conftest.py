import contextlib
import os
import shutil
from dataclasses import dataclass, field

import pytest
from commands import start


@dataclass
class Tab:
    page: object
    errors: list = field(default_factory=list)
    requests: list = field(default_factory=list)

    def texts(self, selector):
        return self.page.locator(selector).all_inner_texts()

    def traces(self, caption):
        """As Plotly drew them."""
        chart = self.page.locator("figure", has_text=caption).first.locator(".js-plotly-plot")
        return chart.evaluate("chart => chart.data")


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        assert not os.environ.get("CI"), "CI must install chromium"
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # No name resolves, so nothing but loopback can be reached.
        options = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=program, args=options)


@pytest.fixture
def tab(browser):
    """It must end with no error in its console."""
    with contextlib.closing(browser.new_context()) as context:
        tab = Tab(context.new_page())
        tab.page.set_default_timeout(90_000)
        tab.page.on("console", lambda message: message.type == "error" and tab.errors.append(message.text))
        tab.page.on("pageerror", lambda error: tab.errors.append(str(error)))
        tab.page.on("request", lambda request: tab.requests.append(request.url))
        yield tab
        assert tab.errors == []


@pytest.fixture
def serve():
    """Starts a server and gives its address. `serve.stop()` ends those started so far."""
    with contextlib.ExitStack() as ending:

        def begin(*arguments):
            server = ending.enter_context(start("serve", *arguments, "--port", 0))
            ending.callback(server.terminate)
            address = server.stdout.readline().strip()
            assert address, server.stderr.read()
            return address

        begin.stop = ending.close
        yield begin
