"""Runs rdma-core's own tests on $DEV, and prints a line `VERDICT NAME` for each.

Each test has a process of its own, so that a crash or a hang costs one.
Arguments choose the tests whose names contain them.
"""

import os
import random
import signal
import sys
import unittest
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

SUITE = Path("/usr/share/doc/rdma-core/tests")
FOR_HARDWARE = ("mlx5", "efa", "cuda")
VERDICTS = {0: "pass", 10: "skip"}
SECONDS_PER_TEST = 100


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for item in suite:
        if isinstance(item, unittest.TestSuite):
            yield from flatten(item)
        else:
            yield item


def discover() -> dict[str, unittest.TestCase]:
    # The package's own __init__ imports every file, and those for hardware are slow to load.
    package = sys.modules["tests"] = type(sys)("tests")
    package.__path__ = [str(SUITE)]
    sys.argv[1:] = ["--dev", os.environ["DEV"], "--gid", os.environ["GID"]]
    sys.path.append(str(SUITE))
    import_module("args_parser").parser.parse_args()

    tests = {}
    for file in sorted(SUITE.glob("test_*.py")):
        if not any(word in file.stem for word in FOR_HARDWARE):
            module = import_module(f"tests.{file.stem}")
            suite = unittest.defaultTestLoader.loadTestsFromModule(module)
            tests.update((test.id(), test) for test in flatten(suite))
    return tests


def run_in_child(test: unittest.TestCase) -> int:
    os.setsid()
    os.dup2(2, 1)
    signal.alarm(SECONDS_PER_TEST)
    random.seed(test.id())
    result = unittest.TestResult()
    unittest.TestSuite([test]).run(result)
    for _, trace in result.errors + result.failures:
        print(f"{test.id()}: {trace}", file=sys.stderr, flush=True)
    if not result.wasSuccessful():
        return 1
    return 10 if result.skipped else 0


def verdict(test: unittest.TestCase) -> str:
    child = os.fork()
    if child == 0:
        os._exit(run_in_child(test))
    # Until it is reaped, the child keeps the number of the group that its own children are in.
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    os.killpg(child, signal.SIGKILL)
    return VERDICTS.get(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "fail")


def main() -> None:
    wanted = sys.argv[1:] or [""]
    for name, test in discover().items():
        if any(part in name for part in wanted):
            print(verdict(test), name, flush=True)


main()
