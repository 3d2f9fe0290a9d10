#!/usr/bin/env python3
"""Files share a unity group only if no name in one can change its meaning through the other."""

import subprocess
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "cmake" / "unity_groups.py"


def private(code):
    return f"namespace {{\n{code}\n}}  // namespace\n"


def are_grouped(first, second):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.cpp").write_text(first)
        Path(folder, "b.cpp").write_text(second)
        printed = subprocess.check_output([SCRIPT, "a.cpp", "b.cpp"], cwd=folder, text=True)
    return "|" in printed


ERF = private("double erf(double) { return 42; }")
ENUMS = "enum class A { low, high };\nenum class B : int { high, low };\n"


class Groups(unittest.TestCase):
    def test_a_private_function_clashes_with_any_use(self):
        for use in ["return erf(1.0);", "return at(erf);", "return erf;", "f = &erf;"]:
            self.assertFalse(are_grouped(ERF, f"auto b() {{ {use} }}\n"), use)

    def test_variables_and_members_do_not_clash(self):
        for use in ["const double erf = 1; return erf;", "return x.erf();", "return Op::erf;"]:
            self.assertTrue(are_grouped(ERF, f"auto b() {{ {use} }}\n"), use)

    def test_constants_and_macros_are_private(self):
        for first in ["const int kLimit(1);\n", "const int kLimit = 1;\n", "#define kLimit 1\n"]:
            self.assertFalse(are_grouped(first, "int b() { return kLimit; }\n"), first)

    def test_enumerators_clash_unless_they_are_the_same(self):
        self.assertFalse(are_grouped(ENUMS + "using enum A;\n", ENUMS + "using enum B;\n"))
        self.assertTrue(are_grouped(ENUMS + "using enum A;\n", ENUMS + "using enum A;\n"))

    def test_aliases_clash_unless_they_are_the_same(self):
        self.assertFalse(are_grouped("using Real = float;\n", "using Real = double;\n"))
        self.assertTrue(are_grouped("using Real = float;\n", "using Real = float;\n"))

    def test_a_macro_before_an_include_stays_alone(self):
        self.assertFalse(are_grouped("#define WIDTH 8\n#include <x.h>\n", "int b();\n"))


if __name__ == "__main__":
    unittest.main()
