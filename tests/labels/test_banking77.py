"""A head on a public labelled set. QILN_BANKING77 names the folder with train.csv and test.csv."""

import os
from pathlib import Path

import numpy as np
import pytest

from benchmarks.labels import MODEL, accuracy, copy_rows, downloaded, with_peer, with_qiln

FOLDER = os.environ.get("QILN_BANKING77")


@pytest.mark.slow
@pytest.mark.skipif(FOLDER is None, reason="QILN_BANKING77 is not set")
def test_the_head_is_within_a_point_of_scikit_learn(tmp_path):
    model = downloaded(MODEL)
    files = [
        copy_rows(Path(FOLDER, name), tmp_path / name, "text", "category", 2500)
        for name in ("train.csv", "test.csv")
    ]
    rows, best = with_qiln(model, *files, tmp_path)[0], with_peer(model, *files, 1, 10, 100)[0]
    assert accuracy(rows) >= max(best.values()) - 0.01
    assert np.mean([row["confidence"] for row in rows]) == pytest.approx(accuracy(rows), abs=0.03)
