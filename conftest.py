"""Uses the recorded durations to mark slow tests, and to keep both workers busy to the end."""

import json
from collections import Counter, defaultdict
from pathlib import Path

import pytest

RECORD = Path(__file__).parent / "tests/durations.json"
SLOW_SECONDS = 2

measured = Counter()


def file_of(test_id):
    return test_id.partition("::")[0]


def pytest_addoption(parser):
    parser.addoption("--record-durations", action="store_true", help=f"rewrite {RECORD.name}")


@pytest.hookimpl(tryfirst=True)  # before -m picks by marker
def pytest_collection_modifyitems(config, items):
    recorded = json.loads(RECORD.read_text())
    for item in items:
        # A notebook's cells depend on one another, so none can be left out.
        is_slow = item.nodeid in recorded["slow"] and item.path.suffix == ".py"
        if is_slow or "browser" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)
    cases = defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item.get_closest_marker("sweep"))
    named = any("::" in argument for argument in config.args)
    if not named and (left_out := [test for test, marks in cases.items() if all(marks)]):
        raise pytest.UsageError(f"CI would run no case of {left_out}. Only sample long lists.")
    # A worker takes a file at a time. With the longest first, only short ones are left at the end.
    items.sort(key=lambda item: -recorded["files"].get(file_of(item.nodeid), float("inf")))


def pytest_runtest_logreport(report):
    measured[report.nodeid] += report.duration


def pytest_sessionfinish(session, exitstatus):
    config = session.config
    if config.option.record_durations and not hasattr(config, "workerinput"):
        files = Counter()
        for test_id, seconds in measured.items():
            files[file_of(test_id)] += seconds
        slow = {test_id: s for test_id, s in measured.items() if s >= SLOW_SECONDS}
        record = {
            "files": {name: round(seconds) for name, seconds in sorted(files.items())},
            "slow": {name: round(seconds) for name, seconds in sorted(slow.items())},
        }
        RECORD.write_text(json.dumps(record, indent=1) + "\n")
