"""A cache's version follows the code that fills it, and not that code's prose."""

import shutil
from pathlib import Path

import pytest

from baton_kernels import ggml, groups, int4, packed, weights
from baton_kernels.code_digest import code_digest
from baton_kernels.cpu import grouped_panels, packing, weight_file

SOURCE = '''"""A module."""
class Scale:
    """A class."""
    def apply(self, x, *, by=1, unit=None):
        """A method."""
        if x:  # a comment
            x = x[1:] * by
            x += 0
        return {**x, "": f"{x!r:>{by}} é{unit}"}
'''


@pytest.fixture
def digest(tmp_path):
    def of(source):
        (tmp_path / "module.py").write_text(source, "utf-8")
        return code_digest([tmp_path / "module.py"])

    return of


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("A module.", "Reworded,\non two lines."),
        ('    """A class."""\n', ""),
        ("A method.", "Reworded."),
        ("# a comment", "\n# another\n"),
        ("x[1:] * by", "(\nx[1 :]\n* by)"),
        ('"":', "'':"),
    ],
)
def test_prose_and_formatting_do_not_count(digest, old, new):
    assert old in SOURCE
    assert digest(SOURCE.replace(old, new)) == digest(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("by=1", "by=2"),
        ("by=1", "by=1.0"),
        ("by=1", "by=True"),
        ("unit=None", "unit"),
        ("unit=None", "unit=0"),
        ("unit=None", 'unit=""'),
        ("* by", "/ by"),
        ("[1:]", "[:1]"),
        ("    x += 0", "x += 0"),
        ("**x,", "None: x,"),
        ('"":', '"#":'),
        ("!r", "!s"),
        (" é", "é"),
    ],
)
def test_any_change_to_the_code_counts(digest, old, new):
    assert old in SOURCE
    assert digest(SOURCE.replace(old, new)) != digest(SOURCE)


def test_every_version_of_python_gives_one_digest(digest):
    assert digest(SOURCE)[:16] == "3ad53771bd9c3180"


@pytest.mark.parametrize(
    "module", [weights, groups, ggml, packed, int4, packing, grouped_panels, weight_file]
)
def test_weights_are_packed_again_for_new_code_but_not_for_new_prose(tmp_path, monkeypatch, module):
    before, copy = weight_file.packer_version(), Path(shutil.copy(module.__file__, tmp_path))
    monkeypatch.setattr(module, "__file__", str(copy))
    copy.write_text(copy.read_text().replace('"""', '# A comment.\n"""Reworded. ', 1))
    assert weight_file.packer_version() == before
    copy.write_text(copy.read_text() + "BLOCK = 128\n")
    assert weight_file.packer_version() != before
