"""A damaged table gives rows or a refusal."""

import datetime
import io
import re
import zipfile

import openpyxl

from qiln.training.examples import ExamplesFile, read_answered
from tests.support.fuzz import fuzz, mutate_bytes

ROWS = [
    ("Body", "Team", "When"),
    ('caf\u00e9, "b"\nc', "x", datetime.date(2020, 1, 2)),
    (1.5, True, datetime.timedelta(hours=30)),
    (datetime.time(1, 2), 7, "=A2"),
]
VALUES = (b"", b"0", b"-1", b"1e999", b"99999999", b"x", b"d", b"e", b"XFD9", b"A0", b"[h]", b"%")


def test_a_changed_workbook_is_read_or_refused(tmp_path):
    book, saved, path = openpyxl.Workbook(), io.BytesIO(), tmp_path / "rows.xlsx"
    for row in ROWS:
        book.active.append(row)
    book.save(saved)
    with zipfile.ZipFile(saved) as archive:
        parts = {name: archive.read(name) for name in sorted(archive.namelist())}
    del parts["docProps/core.xml"]  # it holds the time

    def attempt(rng):
        name = rng.choice([*parts, *["xl/worksheets/sheet1.xml"] * 10, *["xl/styles.xml"] * 3])
        data = parts[name]
        if rng.random() < 0.7:  # an attribute or a text, so that it stays XML
            found = rng.choice(list(re.finditer(rb'(?<==")[^"]*|(?<=>)[^<]+', data)))
            data = data[: found.start()] + rng.choice(VALUES) + data[found.end() :]
        else:
            data = mutate_bytes(rng, data)
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for each, content in {**parts, name: data}.items():
                archive.writestr(zipfile.ZipInfo(each), content)
        if rng.random() < 0.1:
            path.write_bytes(mutate_bytes(rng, path.read_bytes()))
        source = ExamplesFile(prompts_file=str(path), prompt_template="{Body} {When}")
        assert all(each.answer for each in read_answered(source, "Team", True))

    assert all(fuzz(attempt, rounds=60))
