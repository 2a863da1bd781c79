"""A program written against a release keeps working."""

import json

import pytest

import public_api
from support import ROOT

BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(released, current):
    """The ways in which a call of the released signature can fail or change under the current."""
    now = {parameter[0]: parameter for parameter in current}
    positions = [name for name, kind, *_ in current if kind in BY_POSITION]
    released_names = [name for name, *_ in released]
    for position, (name, kind, *default) in enumerate(released):
        if name not in now:
            yield f"{name} is gone"
        elif kind in BY_POSITION and positions[position : position + 1] != [name]:
            yield f"{name} has moved"
        elif now[name][1] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} is passed in another way"
        elif default and now[name][2:] != default:
            yield f"{name} has another default"
    has_kwargs = any(kind == "VAR_KEYWORD" for _, kind, *_ in released)
    for name, kind, *default in current:
        if name not in released_names and not default and not kind.startswith("VAR"):
            yield f"{name} is new and required"
        elif name not in released_names and has_kwargs:
            yield f"{name} takes a keyword that used to be passed on"


@pytest.mark.filterwarnings("ignore:The `ipykernel.comm.Comm` class")  # from ipywidgets 7
@pytest.mark.parametrize("release", sorted(ROOT.glob("tests/releases/*")), ids=lambda p: p.stem)
def test_every_released_name_signature_and_flag_is_kept(release):
    released, current = json.loads(release.read_text()), public_api.describe()
    assert released.keys() - current.keys() == set()
    problems = {}
    for name, old in released.items():
        if name.startswith("shardviz "):
            problems[name] = [] if current[name] in (old, [False, old[1]]) else ["it has changed"]
        elif old is not None:
            problems[name] = list(breaks(old, current[name]))
    assert {name: found for name, found in problems.items() if found} == {}


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda a, b=1, d=0, *, c=2, e=3: 0, []),
        (lambda a=0, b=1, c=2: 0, []),
        (lambda a, *, c=2: 0, ["b is gone"]),
        (lambda a, d=0, b=1, *, c=2: 0, ["b has moved"]),
        (lambda a, /, b=1, *, c=2: 0, ["a is passed in another way"]),
        (lambda a, b=2, *, c=2: 0, ["b has another default"]),
        (lambda a, b=1, *, c=2, d: 0, ["d is new and required"]),
    ],
)
def test_the_guard_tells_a_break_from_an_addition(changed, expected):
    released = public_api.signature(lambda a, b=1, *, c=2: 0)
    assert list(breaks(released, public_api.signature(changed))) == expected
