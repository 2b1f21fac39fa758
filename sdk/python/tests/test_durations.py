"""The table is the one that the command is tested against."""

import json
import re
from pathlib import Path

import pytest
from coppicefs._durations import _duration

CASES = json.loads((Path(__file__).parent / "durations.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize(("text", "seconds"), CASES["seconds"].items())
def test_durations_read_as_people_type_them(text, seconds):
    assert _duration(text) == _duration(seconds)


@pytest.mark.parametrize(("text", "message"), CASES["refused"].items())
def test_unclear_durations_are_refused(text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        _duration(text)
