"""The program on a pseudo-terminal, as a person would run it."""

import contextlib
import fcntl
import os
import pty
import re
import select
import subprocess
import termios
import time


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor, self.process = descriptor, process
        self.unread = b""

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def expect(self, pattern, timeout=30):
        """What appears from here to the end of the first match."""
        deadline = time.monotonic() + timeout
        while not (match := re.search(pattern.encode(), self.unread)):
            ready = select.select([self.descriptor], [], [], max(0, deadline - time.monotonic()))[0]
            try:
                chunk = os.read(self.descriptor, 1 << 16) if ready else b""
            except OSError:  # the program has ended
                chunk = b""
            assert chunk and time.monotonic() < deadline, f"no {pattern!r} in {self.unread[-2000:]!r}"
            self.unread += chunk
        seen, self.unread = self.unread[: match.end()], self.unread[match.end() :]
        return seen.decode().replace("\r\n", "\n")

    def expect_editor(self, prompt):
        """The editor shows its prompt a moment before it takes the terminal out of line mode."""
        self.expect(r"\x1b\[\?2004h" + prompt)
        while termios.tcgetattr(self.descriptor)[3] & termios.ICANON and self.process.poll() is None:
            time.sleep(0.001)

    def rest(self):
        """All that appears from here until the program ends."""
        with contextlib.suppress(OSError):
            while chunk := os.read(self.descriptor, 1 << 16):
                self.unread += chunk
        return self.unread.decode()

    def status(self):
        return self.process.wait(30)


@contextlib.contextmanager
def terminal(sluice, *args, columns=80):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (24, columns))
    process = subprocess.Popen(
        sluice.command(*args),
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=sluice.env | {"TERM": "xterm", "NO_COLOR": ""},
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    os.close(theirs)
    try:
        yield Terminal(ours, process)
    finally:
        process.kill()
        process.wait()
        os.close(ours)
