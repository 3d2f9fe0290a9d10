import tempfile
import unittest
from pathlib import Path

from check_layers import faults


def check(name, include):
    """The faults of a library with the folders low and high, and one file."""
    files = {
        "cmake/library.cmake": "set(TESSERA_FOLDERS low\n    high)",
        name: f"#pragma once\n#include {include}\n",
    }
    with tempfile.TemporaryDirectory() as root:
        for path, text in files.items():
            Path(root, path).parent.mkdir(parents=True, exist_ok=True)
            Path(root, path).write_text(text)
        return "".join(faults(Path(root)))


class CheckLayersTest(unittest.TestCase):
    def test_allowed_includes_pass(self):
        self.assertEqual(check("high/a.h", '"tessera/low/b.h"'), "")
        self.assertEqual(check("high/a.h", "<string_view>"), "")
        self.assertEqual(check("high/a.cpp", '"tessera/low/detail/b.h"'), "")
        self.assertEqual(check("low/detail/a.h", "<fmt/core.h>"), "")
        self.assertEqual(check("tessera.h", '"tessera/high/a.h"'), "")

    def test_a_folder_cannot_include_a_later_one(self):
        self.assertIn("low/detail/a.cpp:2", check("low/detail/a.cpp", '"tessera/high/b.h"'))
        self.assertIn("low comes before high", check("low/a.cpp", "<tessera/high/b.h>"))
        self.assertIn("comes before", check("high/a.cpp", '"tessera/tessera.h"'))

    def test_other_spellings_are_no_way_around(self):
        self.assertIn("its own files", check("low/a.cpp", '"../high/b.h"'))
        self.assertIn("no folder", check("low/a.cpp", '"tessera/low/../high/b.h"'))

    def test_a_public_header_stands_alone(self):
        self.assertIn("only standard", check("low/a.h", "<mpi.h>"))
        self.assertIn("only standard", check("low/a.h", "<Eigen/Core>"))
        self.assertIn("subfolder", check("low/a.h", '"tessera/low/detail/b.h"'))
        self.assertIn("subfolder", check("tessera.h", '"tessera/low/detail/b.h"'))


if __name__ == "__main__":
    unittest.main()
