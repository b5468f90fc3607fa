"""Drive headless Chromium through its DevTools pipe, with the network switched off."""

import base64
import contextlib
import json
import os
import select
import shutil
import subprocess
import time

TIMEOUT_SECONDS = 120
_FLAGS = """--headless --remote-debugging-pipe --use-angle=swiftshader --enable-unsafe-swiftshader
    --no-first-run --disable-background-networking --disable-component-update --disable-sync
    --disable-quic --window-size=1200,900""".split()  # noqa: SIM905


def find_chromium():
    names = "chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"
    return next(filter(None, map(shutil.which, names)), None)


class Page:
    """One tab. `events` holds the notifications that it has sent."""

    def __init__(self, process):
        self._process, self._buffer, self._call_count = process, b"", 0
        self._session, self.events = {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")
        limits = {"latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
        self.call("Network.emulateNetworkConditions", offline=True, **limits)

    def _read_message(self):
        while b"\0" not in self._buffer:
            assert select.select([self._process.stdout], [], [], TIMEOUT_SECONDS)[0], "timeout"
            chunk = os.read(self._process.stdout.fileno(), 2**20)
            assert chunk, "Chromium exited"
            self._buffer += chunk
        message, _, self._buffer = self._buffer.partition(b"\0")
        return json.loads(message)

    def call(self, method, **parameters):
        self._call_count += 1
        request = {"id": self._call_count, "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._read_message()).get("id") != self._call_count:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return reply["result"].get("value")

    def wait_until(self, expression):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self.evaluate(expression):
            assert time.monotonic() < deadline, expression
            time.sleep(0.1)

    def click_point(self, x, y):
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def capture_png(self, **parameters):
        return base64.b64decode(self.call("Page.captureScreenshot", **parameters)["data"])


@contextlib.contextmanager
def open_page(path, profile_directory):
    flags = [*_FLAGS, f"--user-data-dir={profile_directory}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium has no sandbox for root
    # Chromium reads commands from descriptor 3, and replies on 4.
    argv = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", find_chromium(), *flags]
    with subprocess.Popen(
        argv, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        try:
            page = Page(process)
            page.call("Page.navigate", url=path.resolve().as_uri())
            yield page
        finally:
            process.terminate()
