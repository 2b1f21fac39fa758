"""Forks eight attempts at a task, tests each, merges the winner and drops the rest.

The task is to mend a function that finds a median. Eight fixed guesses stand for what eight agents might write.
With a server running, and the coppice program on the PATH:

    pip install ./sdk/python
    python examples/best_of_eight.py
"""

import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import coppicefs

SOURCE = "def median(xs):\n    s, n = sorted(xs), len(xs)\n    return {}\n"
GUESSES = [
    "s[n // 2]",
    "xs[n // 2]",
    "sum(xs) / n",
    "s[(n - 1) // 2]",
    "(s[0] + s[-1]) / 2",
    "(s[n // 2] + s[(n - 1) // 2]) / 2",
    "(s[n // 2] + s[n // 2 - 1]) / 2",
    "s[n]",
]
CASES = [([1], 1), ([9, 1, 2], 2), ([1, 2, 3, 10], 2.5), ([5, 0, 0, 0, 7], 0)]
TESTS = f"from median import median\nprint(sum(median(xs) == want for xs, want in {CASES}))\n"


def score(disk: coppicefs.Disk, home: str) -> int:
    """Runs the tests, and returns how many pass. Each run sees its own disk at the same path."""
    return int(disk.run([sys.executable, "-B", "tests.py"], at=home, capture_output=True).stdout or 0)


def work_on(branch: coppicefs.Disk, guess: str, home: str) -> int:
    branch.write("median.py", SOURCE.format(guess))
    passed = score(branch, home)
    branch.set(labels={"passed": str(passed)})
    return passed


def main(home: str) -> None:
    task = coppicefs.connect().create(f"median-{uuid.uuid4().hex[:6]}", ttl=3600)
    task.write("median.py", SOURCE.format("s[0]"))
    task.write("tests.py", TESTS)
    start = task.checkpoint("start")

    attempts = start.branches(f"{task.name}-attempt", len(GUESSES), ttl=600)  # they go even if this program dies
    with ThreadPoolExecutor(len(attempts)) as pool:
        scores = dict(zip(attempts, pool.map(partial(work_on, home=home), attempts, GUESSES), strict=True))
    for attempt, passed in scores.items():
        print(f"{attempt.name}: {passed} of {len(CASES)} tests pass")

    winner = max(attempts, key=lambda attempt: scores[attempt])
    with task.attempt(f"merge {winner.name}") as merging:
        task.merge(winner)
        if score(task, home) < len(CASES):
            raise SystemExit("no attempt passes every test, so the disk is as it was")
        merging.mark_good()
    for attempt in attempts:
        attempt.delete()

    print(f"Merged {winner.name} into {task.name}, which expires in an hour:")
    for change in start.diff(task, patch=True):
        print(change.patch, end="")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
