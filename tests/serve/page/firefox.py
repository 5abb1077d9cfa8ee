"""Drives Firefox through Marionette, its own protocol for WebDriver. Playwright needs a Firefox of its own build."""

import contextlib
import json
import socket
import subprocess

from serving import until

PREFERENCES = {"marionette.port": 0, "dom.ipc.processPrelaunch.enabled": False, "browser.startup.page": 0}


class Firefox:
    def __init__(self, stream):
        self.stream = stream
        self._read()  # Firefox speaks first.
        self.call("NewSession")
        self.call("SetTimeouts", implicit=60_000)

    def _read(self):
        """A message is its length, a colon, and JSON."""
        length = b"".join(iter(lambda: self.stream.read(1) or b":", b":"))
        return json.loads(self.stream.read(int(length)))

    def call(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self.stream.write(b"%d:%s" % (len(message), message))
        self.stream.flush()
        _, _, error, result = self._read()
        assert not error, error
        return result

    def find(self, selector):
        """Waits for an element, and returns the reference to it."""
        return self.call("FindElement", using="css selector", value=selector)["value"]

    def click(self, selector):
        [element] = self.find(selector).values()
        self.call("ElementClick", id=element)

    def type(self, selector, text):
        [element] = self.find(selector).values()
        self.call("ElementSendKeys", id=element, text=text)

    def drag(self, selector, across):
        """Drags so many pixels to the right, from the element's middle."""
        moves = [{"type": "pointerMove", "origin": self.find(selector), "x": x, "y": 0} for x in (0, across)]
        actions = [moves[0], {"type": "pointerDown", "button": 0}, moves[1], {"type": "pointerUp", "button": 0}]
        self.call("PerformActions", actions=[{"type": "pointer", "id": "mouse", "actions": actions}])


@contextlib.contextmanager
def running(program, profile):
    profile.mkdir()
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in PREFERENCES.items()]
    (profile / "user.js").write_text("".join(lines))
    arguments = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            port_file = profile / "MarionetteActivePort"
            port = int(until(lambda: port_file.exists() and port_file.read_text()))
            with socket.create_connection(("127.0.0.1", port), 120) as connection, connection.makefile("rwb") as stream:
                yield Firefox(stream)
        finally:
            process.terminate()
