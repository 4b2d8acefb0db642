"""Chromium, driven through chromedriver's WebDriver protocol."""

import base64
import os
import re
import signal
import subprocess
import time
from contextlib import contextmanager

import httpx

from tests.support.programs import require_program

_FLAGS = [
    "--headless",
    "--no-sandbox",  # its sandbox refuses to run as root, as CI does
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # pages are files, or the test's own
]


class Browser:
    def __init__(self, client):
        self._client = client

    def _send(self, path, **body):
        response = self._client.post(path, json=body)
        assert response.is_success, response.text
        return response.json()["value"]

    def _devtools(self, command, **params):
        return self._send("goog/cdp/execute", cmd=command, params=params)

    def open(self, path, *, scheme="light", width=1200, height=600, scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self._devtools("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self._devtools("Emulation.setEmulatedMedia", features=features)
        self._send("url", url=path if isinstance(path, str) else path.as_uri())

    def evaluate(self, expression, *arguments):
        """Give an expression's value, once the page has drawn what the last action changed."""
        drawn = "await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
        script = f"return (async () => {{ {drawn}; return {expression}; }})()"
        return self._send("execute/sync", script=script, args=arguments)

    def until(self, expression, *arguments):
        """Wait for an expression to be true."""
        deadline = time.monotonic() + 45
        while not self.evaluate(expression, *arguments):
            assert time.monotonic() < deadline, (
                expression,
                arguments,
                self.evaluate("document.body.innerText"),
            )

    def reload(self):
        self._send("refresh")

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self._client.get("screenshot").json()["value"]))

    def press(self, *keys):
        """Press keys one after another, wherever the focus is."""
        strokes = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        self._send("actions", actions=[{"type": "key", "id": "keyboard", "actions": strokes}])

    def each(self, selector, expression="element.textContent"):
        return self.evaluate(
            f"[...document.querySelectorAll(arguments[0])].map((element) => {expression})", selector
        )

    def _element(self, selector):
        (id,) = self._send("element", using="css selector", value=selector).values()
        return f"element/{id}"

    def click(self, selector):
        self._send(f"{self._element(selector)}/click")

    def type(self, selector, text):
        self._send(f"{self._element(selector)}/value", text=text)

    def drag(self, start, end):
        first, last = ({"type": "pointerMove", "x": int(x), "y": int(y)} for x, y in (start, end))
        moves = [first, {"type": "pointerDown", "button": 0}, last, {"type": "pointerUp", "button": 0}]
        self._send("actions", actions=[{"type": "pointer", "id": "mouse", "actions": moves}])

    def complaints(self):
        """Give what the console has said since the last call, such as errors and refused requests."""
        return [entry["message"] for entry in self._send("se/log", type="browser")]


@contextmanager
def open_browser(profile):
    options = {"binary": require_program("chromium"), "args": [*_FLAGS, f"--user-data-dir={profile}"]}
    wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "ALL"}}
    command = [require_program("chromedriver"), "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as driver:
        try:
            port = next(
                found[1] for line in driver.stdout if (found := re.search(r"on port ([1-9]\d*)", line))
            )
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=100, trust_env=False) as client:
                browser = Browser(client)
                session = browser._send("session", capabilities={"alwaysMatch": wanted})["sessionId"]
                client.base_url = client.base_url.join(f"session/{session}")
                yield browser
        finally:
            os.killpg(driver.pid, signal.SIGKILL)  # the browser is in its group
