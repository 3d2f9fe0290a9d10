"""The plugin must not hide a finding in the project's own code."""

import subprocess
import tempfile
import unittest
from pathlib import Path

import tidy

HEADER = "int defined_in_header() { return 0; }\n"
SOURCE = """
#include <string>
#include <vector>
#include <vector>
#include "own.h"
#include <cases.h>
using std::stoi;
namespace outer {
template <class T> T BadName(T value) { T moved = std::move(value); return value + moved; }
std::string instance() { return BadName(std::string()); }
}
CASE { std::vector<int> list; return list.size() == 0; }
"""
CHECKS = [
    "bugprone-use-after-move",
    "misc-definitions-in-headers",
    "misc-unused-using-decls",
    "readability-container-size-empty",
    "readability-duplicate-include",
    "readability-identifier-naming",
]


class PluginTest(unittest.TestCase):
    def test_findings_remain(self) -> None:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "system").mkdir()
            (folder / "system/cases.h").write_text("#define CASE bool test_case()\n")
            (folder / "own.h").write_text(HEADER)
            (folder / "faulty.cpp").write_text(SOURCE)
            command = [
                *tidy.tidy_command(tidy.tool_version()),
                f"--config-file={tidy.ROOT / '.clang-tidy'}",
                *["faulty.cpp", "--", "-std=c++20", "-isystem", "system"],
            ]
            report = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
        for check in CHECKS:
            self.assertIn(f"[{check}", report)


if __name__ == "__main__":
    unittest.main()
