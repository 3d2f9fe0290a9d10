"""What the tests of tessera-run share."""

import os
import queue
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

PATIENCE = 120
TINY_MODEL = ["--layers=1", "--width=16", "--hidden=23", "--heads=4", "--batch=5", "--length=15"]


def scratch_environment(folder):
    """Works in `folder`, which also takes what killed jobs leave behind."""
    os.chdir(folder)
    os.environ.update(TMPDIR=folder, OMP_NUM_THREADS="1")
    os.environ.pop("TESSERA_FLIGHT_DIR", None)
    Path("text").write_text("".join(f"line {i}: the quick brown fox\n" for i in range(200)))


def losses_in(lines):
    found = (re.fullmatch(r"step (\d+) loss (\S+)\s*", line) for line in lines)
    return [(int(match[1]), match[2]) for match in found if match]


class Supervised:
    """A command whose output, of both streams, is read line by line."""

    def __init__(self, command):
        self.process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self.lines = []
        self.unread = queue.Queue()
        threading.Thread(target=self.listen, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGHUP)
            self.process.wait(PATIENCE)
        if failure:
            print("".join(self.lines[-40:]))

    def listen(self):
        with self.process.stdout as output:
            for line in output:
                self.unread.put(line)
        self.unread.put(None)

    def expect(self, pattern):
        """Reads up to the next line that matches."""
        deadline = time.monotonic() + PATIENCE
        while (line := self.unread.get(timeout=deadline - time.monotonic())) is not None:
            self.lines.append(line)
            if match := re.search(pattern, line):
                return match
        raise AssertionError(f"it ended without printing {pattern}")

    def finish(self):
        status = self.process.wait(PATIENCE)
        self.lines += iter(lambda: self.unread.get(timeout=PATIENCE), None)
        return status

    @property
    def output(self):
        return "".join(self.lines)

    def ranks(self, count):
        """The process ids of its own ranks, once there are so many."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline and self.process.poll() is None:
            try:
                found = trainers_below(self.process.pid)
                if len(found) == count:
                    return found
            except OSError:
                pass  # A process has ended while it was looked at.
            time.sleep(0.002)
        raise AssertionError(f"{count} ranks did not come")


def trainers_below(parent):
    found = []
    for listing in Path(f"/proc/{parent}/task").glob("*/children"):
        for child in listing.read_text().split():
            is_trainer = Path(f"/proc/{child}/comm").read_text().strip() == "tessera-train"
            found += [int(child)] if is_trainer else trainers_below(child)
    return found
