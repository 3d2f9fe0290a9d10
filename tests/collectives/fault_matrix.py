#!/usr/bin/env python3
"""fault_matrix.py BIN RANKS [LAUNCHER...]: runs every fault of tessera-faults, simulated if there
is no launcher. Each job must end by itself with a failure, name the cause and the rank once,
deliver no wrong data, and leave records from which tessera-diagnose names the same rank."""

import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

SHORT = {"TESSERA_TIMEOUT": "3"}
FINITE = {"TESSERA_CHECK_FINITE": "1"}
SUM = r"all_reduce\(float32\[100000\], sum\)"
# In a pattern, @ is the culprit.
ENDED = r"rank @ (is at the end of its program|ended without meeting|never arrived.*returned)"
GAVE_UP = r"gave up after 3 s.*\n  rank @ "
ABSENT = "^rank @ (never arrived|failed after all_reduce.*: it was busy elsewhere)"
LEFT = "rank @ .*(end of its program|returned|without meeting)"


@dataclass
class Fault:
    name: str
    message: str
    diagnosis: str | None
    settings: dict[str, str] = field(default_factory=dict)
    simulated: bool = True
    launched: bool = True
    # Whether the launcher reports it, and not Tessera.
    by_launcher: bool = False
    # Of a simulated job. A launcher has its own ways of passing a signal on.
    status: int = 1
    keeps_folder: bool = False
    first_too: bool = False


def mismatch(name: str, call: str, usual: str = SUM) -> Fault:
    both = rf"disagree(?=.*rank @ is at {call})(?=.*rank (?!@)\d is at {usual})"
    return Fault(name, both, rf"rank @ (diverged.*|came )?to {call}|{usual}, but rank @ to {call}")


def death(name: str, message: str, diagnosis: str) -> Fault:
    return Fault(name, message, diagnosis, simulated=False, by_launcher=True)


def simulated_death(name: str, message: str, diagnosis: str, status: int) -> Fault:
    return Fault(name, message, diagnosis, launched=False, status=status)


FAULTS = [
    mismatch("collective", "broadcast"),
    mismatch("count", r"all_reduce\(float32\[7\]"),
    mismatch("count-zero", r"all_reduce\(float32\[0\]"),
    mismatch("dtype", r"all_reduce\(int32"),
    mismatch("op", r"all_reduce\(float32\[100000\], max"),
    mismatch("root", r"broadcast\(float32\[100000\], root 1", r"broadcast\S* root 0\)"),
    mismatch("order", r"all_reduce\(float32\[5\]"),
    mismatch("skips", r"all_reduce\(float32\[5\]"),
    Fault(
        "layout", r"disagree(?=.*rank @ is at).*for redistribute with other", r"rank @ .*layouts"
    ),
    Fault(
        "group-order", r"wait for each other(?=.*rank @ for rank).*for rank @", "each other", SHORT
    ),
    Fault("returns", ENDED, r"rank @ .*(end of its program|returned)", first_too=True),
    Fault("returns-from-pair", ENDED, LEFT),
    Fault("returns-from-receive", ENDED, LEFT),
    Fault("stray-message", r"ended without meeting the send.* of rank @", "of rank @"),
    Fault("throws", "rank @: planted failure", "^rank @ failed.*planted", first_too=True),
    Fault("all-throw", r"rank \d: planted failure", r"^rank \d failed.*planted"),
    Fault("others-compute", "rank @: planted failure", "^rank @ failed.*planted", SHORT),
    Fault("stuck", GAVE_UP + "never arrived.*elsewhere after", ABSENT, SHORT, first_too=True),
    Fault("stuck-in-printing", GAVE_UP + "never arrived", ABSENT, SHORT, simulated=False),
    Fault("chain", GAVE_UP + "never arrived", ABSENT, SHORT),
    Fault(
        "sigstop", GAVE_UP + "gave no answer", "^rank @ ", SHORT, simulated=False, first_too=True
    ),
    death("sigkill", "rank @ .*signal 9", "^rank @ left no record"),
    replace(
        death("sigkill", "rank @ .*signal 9", "^rank @ was killed.*after all_reduce"),
        keeps_folder=True,
        first_too=True,
    ),
    death("sigterm", "rank @ .*signal 15", "^rank @ was ended by SIGTERM"),
    death("sigsegv", "rank @ .*signal 11", "^rank @ was ended by SIGSEGV"),
    death("overflow", "rank @ .*signal 11", "^rank @ was ended by SIGSEGV"),
    death("exits", "rank @ with PID", "^rank @ called exit"),
    simulated_death("sigsegv", "rank @ crashed", "^rank @ was ended by SIGSEGV", -signal.SIGSEGV),
    simulated_death("overflow", "rank @ crashed", "^rank @ was ended by SIGSEGV", -signal.SIGSEGV),
    simulated_death("exits", "rank @ called exit", "^rank @ called exit", 1),
    Fault("nan", SUM + ": rank @ passes NaN", "^rank @ failed.*NaN", FINITE),
    Fault("nan-caught", SUM + ": rank @ passes NaN", "^rank @ failed.*NaN", FINITE),
    Fault("nan-in-op", "for relu: rank @ passes NaN", "^rank @ failed.*NaN", FINITE),
    Fault(
        "drift",
        r"from_local: .*drifted apart.* is (2 on rank @|1 on rank 1, and 2)",
        "drifted",
        {"TESSERA_CHECK_REPLICAS": "1"},
    ),
    Fault("bad-setting", r'rank @: TESSERA_TIMEOUT: "soon"', None, simulated=False),
    Fault("never-launches", "gave up after 20 s.*MPI_Init", None, SHORT, simulated=False),
]


def under_hydra(fault: Fault) -> Fault:
    """MPICH's launcher names no rank, and ends the others with SIGKILL. So when one dies, only
    records that were files from the start can name it."""
    if not fault.by_launcher:
        return fault
    fault = replace(fault, message="BAD TERMINATION", keeps_folder=True)
    if fault.name != "sigkill":
        return fault
    return replace(fault, name="sigkill-awaited", diagnosis="^rank @ never arrived")


def run(command: list[str | Path], settings: dict[str, str]) -> tuple[int, str]:
    done = subprocess.run(
        command,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=120,
    )
    return done.returncode, done.stdout


class Matrix:
    def __init__(self, programs: str, ranks: int, launcher: list[str]) -> None:
        self.programs, self.ranks, self.launcher = Path(programs), ranks, launcher
        self.is_hydra = bool(launcher) and "HYDRA" in run([*launcher, "--version"], {})[1]

    def start(self, name: str, culprit: int, settings: dict[str, str]) -> tuple[int, str]:
        # A deadline that is never reached shows that the fault was seen without one.
        usual = {
            "TESSERA_RANKS": str(self.ranks),
            "TESSERA_TIMEOUT": "600",
            "MPIEXEC_TIMEOUT": "90",
        }
        program = self.programs / "tessera-faults"
        return run([*self.launcher, program, name, str(culprit)], usual | settings)

    def check(self, fault: Fault, culprit: int) -> bool:
        """Whether the job ends as it should. If not, it prints what was wanted."""
        with tempfile.TemporaryDirectory() as folder:
            kept = {"TESSERA_FLIGHT_DIR": f"{folder}/kept"} if fault.keeps_folder else {}
            status, output = self.start(
                fault.name, culprit, fault.settings | kept | {"TMPDIR": folder}
            )
            report = ""
            for records in [*Path(folder).glob("tessera-flight-*"), *map(Path, kept.values())]:
                report = run([self.programs / "tessera-diagnose", records], {})[1]
            names_folder = fault.keeps_folder or f"records are in {folder}" in output

        def holds(pattern: str, text: str) -> bool:
            return re.search(pattern.replace("@", str(culprit)), text) is not None

        messages = len(re.findall("^tessera-faults: ", output, re.MULTILINE))
        # Hydra adds the signal with which it ends the ranks that are left.
        statuses = {fault.status, signal.SIGKILL} if self.is_hydra else {fault.status}
        has_failed = status not in (0, 110) if fault.by_launcher else status in statuses
        cause = report.split("\n")[0]
        demands = {
            f"a failure, not status {status}": has_failed,
            "one message": messages == (0 if fault.by_launcher else 1),
            f"a message like {fault.message}": holds(fault.message, output),
            "no wrong data": "WRONG DATA" not in output,
            "the folder's name": not fault.diagnosis or names_folder,
            f"a diagnosis like {fault.diagnosis}": holds(fault.diagnosis or "^$", cause),
        }
        missed = [demand for demand, met in demands.items() if not met]
        if missed or os.environ.get("VERBOSE"):
            title = f"== {fault.name} on rank {culprit}, wanted: {missed}"
            print(f"{title}\n{output}--\n{report}", flush=True)
        return not missed

    def check_no_fault(self, name: str, settings: dict[str, str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            status, output = self.start(name, self.ranks - 1, settings | {"TMPDIR": folder})
        print(output, end="")
        return status == 0 and not output


def main() -> bool:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    matrix = Matrix(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
    jobs = [
        (under_hydra(fault) if matrix.is_hydra else fault, culprit)
        for fault in FAULTS
        if (fault.launched if matrix.launcher else fault.simulated)
        and re.match(os.environ.get("FAULTS", ""), fault.name)
        for culprit in [max(1, matrix.ranks - 2), *([0] if fault.first_too else [])]
    ]
    # Most of a job's time is spent asleep. The longest goes first.
    with ThreadPoolExecutor(3) as pool:
        passed = list(pool.map(lambda job: matrix.check(*job), reversed(jobs)))
    passed.append(matrix.check_no_fault("slow", {"TESSERA_TIMEOUT": "30"}))
    passed.append(matrix.check_no_fault("polls-seldom", SHORT))
    print(f"{sum(passed)} of {len(passed)} jobs ended as they should")
    return not all(passed)


if __name__ == "__main__":
    sys.exit(main())
