#!/usr/bin/env python3
"""Trains under tessera-run while ranks are killed and stops are requested at random times. The
losses and the final weights must be those of an unbroken run, bit for bit. With --lose-a-rank, a
run goes from four ranks to three, and its losses must be those of one device within 1e-4."""

import argparse
import os
import random
import re
import signal
import tempfile
import time
from pathlib import Path

from supervised import TINY_MODEL, Supervised, losses_in, scratch_environment

MPIRUN = Path(__file__).resolve().parent.parent / "support/mpirun"
# So many steps that only a request or --stop-after ends the run.
RUN = [*TINY_MODEL, "--text", "text", "--steps", "1000000", "--dropout", "0.1"]
STEP = r"^step (\d+) loss"
VERDICT = r"^tessera-run: (restart \d+ of|giving up, since it has failed twice)"


def run_to_end(command):
    with Supervised(command) as job:
        assert job.finish() == 0
    return job.lines


def rank_of(process):
    environment = Path(f"/proc/{process}/environ").read_text()
    return re.search(r"\0(?:OMPI_COMM_WORLD|PMI)_RANK=(\d+)", environment)[1]


class Trial:
    def __init__(self, options):
        self.options = options
        self.dice = random.Random(options.seed)
        self.processes = options.ranks if options.launcher else 1
        self.train = [options.bin / "tessera-train", *RUN, "--mesh", "fsdp=2,tp=2"]
        if options.launcher:
            self.train = [MPIRUN, options.launcher, options.ranks, *self.train[:-1], "fsdp=2,tp=-1"]
        self.command = [options.bin / "tessera-run", "--max-restarts", "1000", "--pause", "0.01"]
        self.command += ["--", *self.train, "--run", "run", "--save-every", "3", "--keep", "2"]
        self.lines = []
        self.stopped_at = None
        self.kills = self.stops = self.early_kills = self.named = self.given_up = 0

    def let_it_train(self, job):
        first = int(job.expect(STEP)[1])
        assert self.stopped_at in (None, first - 1), "a stop request has lost steps"
        time.sleep(self.dice.uniform(0, 0.05 if self.processes == 1 else 0.3))

    def kill(self, job):
        """Returns whether tessera-run goes on."""
        self.kills += 1
        is_early = self.kills % 5 == 3
        victim = self.dice.choice(job.ranks(self.processes))
        time.sleep(self.dice.uniform(0, 0.3)) if is_early else self.let_it_train(job)
        rank = rank_of(victim) if self.options.launcher else None
        os.kill(victim, signal.SIGKILL)
        self.stopped_at = None
        self.early_kills += is_early
        cause = job.expect(r"^tessera-run: the job failed.*")[0]
        if blamed := re.search(r": rank (\d+) was killed", cause):
            assert blamed[1] == rank, f"rank {rank} was killed"
            self.named += 1
        else:
            # In a hurry, the launcher kills the others before they can record their end.
            assert is_early or self.options.hurry or not self.options.launcher, cause
        # Two kills can meet one place by chance. A scheduler then repeats the command.
        goes_on = job.expect(VERDICT)[1].startswith("restart")
        self.given_up += not goes_on
        return goes_on

    def stop(self, job):
        self.let_it_train(job)
        request = [signal.SIGTERM, signal.SIGUSR1][self.stops // 2 % 2]
        to_a_rank = self.stops % 2 == 1
        os.kill(
            self.dice.choice(job.ranks(self.processes)) if to_a_rank else job.process.pid, request
        )
        self.stops += 1
        self.stopped_at = int(job.expect(r"^stopped on request, and saved after (\d+) of")[1])
        assert job.finish() == 75
        assert losses_in(job.lines)[-1][0] == self.stopped_at

    def run(self):
        faults = ["kill"] * self.options.kills + ["stop"] * (self.options.stops - 1)
        self.dice.shuffle(faults)
        faults.append("stop")
        while faults:
            with Supervised(self.command) as job:
                while (fault := faults.pop(0)) == "kill" and self.kill(job):
                    pass
                self.stop(job) if fault == "stop" else job.finish()
            self.lines += job.lines
        last = max(step for step, _ in losses_in(self.lines)) + 2
        ending = ["--stop-after", last, "--export"]
        self.lines += run_to_end([*self.command, *ending, "broken"])
        expected = losses_in(run_to_end([*self.train, "--save", "other", *ending, "unbroken"]))
        assert len(expected) == last
        assert set(losses_in(self.lines)) == set(expected), "the losses differ"
        weights = [Path(name, "model.safetensors").read_bytes() for name in ("broken", "unbroken")]
        assert weights[0] == weights[1], "the weights differ"
        assert len(list(Path("run").glob("data-*"))) == 2
        assert self.given_up <= 1 + self.kills // 10
        print(
            f"{self.kills} kills ({self.early_kills} in the first 0.3 s, {self.named} laid "
            f"to their rank, {self.given_up} at a place met before) and {self.stops} stop "
            f"requests: {last} steps are those of an unbroken run"
        )


def lose_a_rank(options):
    # It refuses more ranks than there are slots, as a launcher does.
    Path("start").write_text('#!/bin/sh\n[ "$3" -le "$(cat slots)" ] && exec "$@"\n')
    Path("start").chmod(0o755)
    Path("slots").write_text("4")
    train = [options.bin / "tessera-train", *RUN]
    command = [
        options.bin / "tessera-run",
        "--ranks",
        "2:4",
        "--pause",
        "0",
        "--",
        "./start",
        MPIRUN,
    ]
    command += [options.launcher, "{ranks}", *train, "--mesh", "fsdp=-1"]
    with Supervised([*command, "--run", "run", "--save-every", "2"]) as job:
        job.expect(r"on the mesh\(fsdp=4\)")
        job.expect(r"^step 7 ")
        Path("slots").write_text("3")
        os.kill(job.ranks(4)[2], signal.SIGKILL)
        job.expect(r"^tessera-run: trying 3 ranks")
        job.expect(r"on the mesh\(fsdp=3\)")
        assert int(job.expect(r"^resumed after (\d+) ")[1]) >= 4
        for _ in range(10):
            job.expect(STEP)
        job.process.terminate()
        assert job.finish() == 75
    losses = losses_in(job.lines)
    last = max(step for step, _ in losses)
    expected = dict(losses_in(run_to_end([*train, "--save", "one", "--stop-after", last])))
    assert {step for step, _ in losses} == set(expected)
    worst = max(abs(float(loss) - float(expected[step])) for step, loss in losses)
    assert worst < 1e-4, worst
    print(f"{last} steps on four ranks and then three are within {worst:.1g} of one device's")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=lambda path: Path(path).resolve())
    parser.add_argument("--launcher", help="without one, the ranks are simulated")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--kills", type=int, default=0)
    parser.add_argument("--stops", type=int, default=1)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lose-a-rank", action="store_true")
    parser.add_argument("--hurry", action="store_true", help="spare Open MPI's seconds of grace")
    options = parser.parse_args()
    if options.hurry:
        os.environ.update(OMPI_MCA_odls_base_sigkill_timeout="0")
    with tempfile.TemporaryDirectory() as folder:
        scratch_environment(folder)
        lose_a_rank(options) if options.lose_a_rank else Trial(options).run()


if __name__ == "__main__":
    main()
