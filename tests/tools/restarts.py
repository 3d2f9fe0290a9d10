#!/usr/bin/env python3
"""restarts.py BIN_DIR: when tessera-run starts a job again, and what it passes on to it."""

import os
import re
import signal
import sys
import tempfile
import unittest
from pathlib import Path

from supervised import TINY_MODEL, Supervised, losses_in, scratch_environment

BIN = Path(sys.argv.pop(1)).resolve()
RUN = BIN / "tessera-run"
TRAIN = [BIN / "tessera-train", *TINY_MODEL, "--text", "text"]
QUICK = [RUN, "--pause", "0"]


class Restarts(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        scratch_environment(folder.name)

    def ends(self, status, command):
        with Supervised(command) as job:
            self.assertEqual(job.finish(), status)
        return job.output

    def test_words_stay_words(self):
        words = ["a b", "$HOME", "*", "; touch x", "", "'", "--pause", "n={ranks},{ranks}"]
        output = self.ends(0, [RUN, "--ranks=2:12", "--", "printf", "[%s]", *words])
        self.assertEqual(output, "".join(f"[{word}]" for word in words).replace("{ranks}", "12"))
        self.assertEqual(os.listdir(), ["text"])

    def test_mistakes_are_named(self):
        for words, message in [
            (["--"], "no command"),
            (["--max-restarts", "-1", "--", "true"], '"-1"'),
            (["--max-restarts", "--", "true"], '"--"'),
            (["--pause", "nan", "--", "true"], '"nan"'),
            (["--ranks", "4:3", "--", "echo", "{ranks}"], '"4:3"'),
            (["--ranks", "3:", "--", "echo", "{ranks}"], '"3:"'),
            (["--ranks", "3:4", "--", "true"], "needs {ranks}"),
            (["--", "echo", "{ranks}"], "add --ranks"),
            (["--fast", "--", "true"], "no option --fast"),
        ]:
            self.assertIn(message, self.ends(1, [RUN, *words]))
        self.assertIn('cannot run "echo hello"', self.ends(127, [RUN, "--", "echo hello"]))

    def test_the_pause_grows_and_restarts_run_out(self):
        output = self.ends(3, [RUN, "--max-restarts=3", "--pause=0.01", "--", "sh", "-c", "exit 3"])
        self.assertEqual(re.findall(r"of 3 in (\S+) s", output), ["0.01", "0.02", "0.04"])
        self.assertIn("giving up after 3 restarts", output)

    def test_bad_input_is_not_repeated(self):
        self.ends(0, [*TRAIN, "--steps", "2", "--save-every", "1", "--run", "bad", "--keep", "2"])
        Path("bad/data-2/rank-0.safetensors").write_text("")
        for flags, message in [
            (["--fast"], "--fast"),
            (["--run", "run", "--length", "99999"], "--length 99999"),
            (["--run", "run", "--save", "other"], "--save cannot go with --run"),
            (["--keep", "2"], "--keep needs"),
            (["--run", "bad", "--mesh", "dp=2"], "before it is bad/data-1"),
        ]:
            train = [TRAIN[0], "--text", "text"] if "--length" in flags else TRAIN
            output = self.ends(1, [*QUICK, "--", *train, *flags])
            self.assertRegex(output, f"tessera-run: the job was refused.*rank . failed.*{message}")
            self.assertNotIn("restart", output)
        output = self.ends(1, [*QUICK, "--", "env", "TESSERA_TIMEOUT=soon", *TRAIN])
        self.assertRegex(output, "was refused.*TESSERA_TIMEOUT")

    def test_a_second_failure_at_one_step_is_the_last(self):
        flags = ["--lr", "1e30", "--clip", "0", "--run", "run", "--save-every", "1"]
        output = self.ends(1, [*QUICK, "--", *TRAIN, *flags])
        steps = re.findall(r"the job failed at step (\d+) .*rank 0 failed.*nan at step \1", output)
        self.assertEqual(len(steps), 2, output)
        self.assertIn(f"failed twice at step {steps[0]}", output)
        records = re.findall(r"tessera-run: the flight records are in (.*), for", output)[0]
        diagnose = [BIN / "tessera-diagnose", records]
        self.assertIn("nan", self.ends(0, diagnose))
        self.assertIn("No rank waited", self.ends(0, [*diagnose, "--stragglers"]))

    def test_fewer_ranks_are_tried_until_the_mesh_fits(self):
        # Five cannot start, and four are refused, since three key heads do not divide four heads.
        start = ["sh", "-c", '[ "$0" -le 4 ] && exec "$@" --kv-heads $(($0 - 1))', "{ranks}"]
        output = self.ends(0, [*QUICK, "--ranks", "2:5", "--", *start, *TRAIN, "--steps", "1"])
        self.assertEqual(re.findall(r"trying (\d) ranks", output), ["4", "3"])
        output = self.ends(0, [*QUICK, "--ranks", "2:4", "--", *start, *TRAIN, "--steps", "1"])
        self.assertEqual(re.findall(r"trying (\d) ranks", output), ["3"])
        output = self.ends(1, [*QUICK, "--ranks", "1:5", "--", *start, *TRAIN, "--fast"])
        self.assertEqual(re.findall(r"trying (\d) ranks", output), ["4", "3"])
        self.assertIn("would be refused again", output)

    def test_all_ranks_are_tried_again_after_a_pause(self):
        command = ["--ranks", "2:3", "--max-restarts", "1", "--", "sh", "-c", "echo $0; exit 1"]
        output = self.ends(1, [*QUICK, *command, "{ranks}"])
        self.assertEqual(re.findall(r"^\d$", output, re.MULTILINE), ["3", "2", "3", "2"])

    def test_a_job_that_takes_no_requests_gets_the_signal_itself(self):
        for request in (signal.SIGTERM, signal.SIGUSR1):
            with Supervised([*QUICK, "--", *TRAIN, "--steps", "1000000"]) as job:
                job.expect("^step 1 ")
                job.process.send_signal(request)
                self.assertEqual(job.finish(), 128 + request)
                self.assertIn("not starting it again", job.output)

    def test_a_request_during_a_pause_ends_it(self):
        with Supervised([RUN, "--pause", "1000", "--", "false"]) as job:
            job.expect("restart 1 of")
            job.process.terminate()
            self.assertEqual(job.finish(), 75)

    def test_a_request_before_the_ranks_begin_is_a_stop(self):
        with Supervised([*QUICK, "--", "sh", "-c", "echo waiting; exec sleep 100"]) as job:
            job.expect("waiting")
            job.process.terminate()
            self.assertEqual(job.finish(), 75)

    def test_a_stop_is_seen_whatever_status_the_launcher_gives(self):
        launcher = ["sh", "-c", '"$@"; exit 137', "launcher"]
        with Supervised([*QUICK, "--", *launcher, *TRAIN, "--steps=1000000", "--run=run"]) as job:
            job.expect("^step 1 ")
            os.kill(job.ranks(1)[0], signal.SIGUSR1)
            self.assertEqual(job.finish(), 75)

    def test_no_restart_comes_while_ranks_of_a_killed_launcher_run(self):
        rank = "setsid sh -c 'touch began; sleep 0.2; echo rank ended' &"
        launcher = f"{rank} until [ -e began ]; do sleep 0.01; done; kill -9 $$"
        output = self.ends(137, [*QUICK, "--max-restarts", "0", "--", "sh", "-c", launcher])
        self.assertTrue(output.startswith("rank ended"), output)

    def test_a_stop_with_save_alone_resumes(self):
        with Supervised([*TRAIN, "--steps", "1000000", "--save", "run", "--export", "out"]) as job:
            job.expect("^step 1 ")
            job.process.terminate()
            self.assertEqual(job.finish(), 75)
        self.assertFalse(Path("out").exists())
        after = losses_in(job.lines)[-1][0] + 1
        output = self.ends(0, [TRAIN[0], "--resume", "run", "--stop-after", after])
        self.assertEqual([step for step, _ in losses_in(output.splitlines())], [after])

    def test_repeating_a_finished_run_changes_nothing(self):
        command = [*TRAIN, "--steps", "4", "--run", "run", "--save-every", "1", "--keep", "3"]
        self.assertEqual(len(losses_in(self.ends(0, command).splitlines())), 4)
        self.assertEqual(losses_in(self.ends(0, command).splitlines()), [])
        self.assertEqual(sorted(os.listdir("run")), ["data-2", "data-3", "data-4", "index.json"])
        output = self.ends(0, [TRAIN[0], "--resume", "run/data-3"])
        self.assertEqual([step for step, _ in losses_in(output.splitlines())], [4])
        # Another run takes the folder, and keeps these where they do not pass for its own.
        self.ends(0, [*TRAIN, "--steps", "1", "--save", "run", "--keep", "3"])
        self.assertEqual(sorted(os.listdir("run")), ["data-5", "index.json", "previous-1"])
        self.assertEqual(
            self.ends(0, [TRAIN[0], "--resume", "run/previous-1/data-3"]).count("loss "), 1
        )

    def test_going_on_from_an_older_checkpoint_keeps_as_many(self):
        self.ends(0, [*TRAIN, "--steps", "6", "--run", "run", "--save-every", "1", "--keep", "3"])
        self.ends(0, [TRAIN[0], "--resume", "run/data-4", "--save", "run", "--save-every", "1"])
        self.assertEqual(sorted(p.name for p in Path("run").glob("data-*")), ["data-7", "data-8"])

    def test_data_without_an_index_gets_a_warning(self):
        command = [*TRAIN, "--steps", "1", "--run", "run"]
        self.assertNotIn("no index.json", self.ends(0, command))
        Path("run/index.json").unlink()
        self.assertIn("holds data but no index.json", self.ends(0, command))

    def test_the_manuals_slurm_script_saves_and_requeues(self):
        page = (Path(__file__).resolve().parents[2] / "docs/long-runs.md").read_text()
        Path("job").write_text(re.search(r"```bash\n(.*?)```", page, re.DOTALL)[1])
        Path("book.txt").write_text(Path("text").read_text())
        # It has lost two ranks, and simulates the mesh on two.
        stand_ins = {
            "srun": f'[ "${{3#*=}}" -le 30 ] && shift 3 && exec "$@" {" ".join(TINY_MODEL)}',
            "scontrol": 'echo "scontrol $*"',
        }
        for name, script in stand_ins.items():
            Path(name).write_text(f"#!/bin/sh\n{script}\n")
            Path(name).chmod(0o755)
        path = f"PATH={Path.cwd()}:{BIN}:{os.environ['PATH']}"
        for start in ("trying 30 ranks", "^resumed after"):
            with Supervised(["env", path, "SLURM_JOB_ID=7", "bash", "job"]) as job:
                job.expect(start)
                job.expect("^step ")
                job.process.send_signal(signal.SIGUSR1)
                self.assertEqual(job.finish(), 75)
                self.assertRegex(
                    job.output, "(?s)stopped on request, and saved.*scontrol requeue 7"
                )


if __name__ == "__main__":
    unittest.main()
