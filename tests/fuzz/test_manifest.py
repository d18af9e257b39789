import contextlib
import io
import json
import shutil

import pytest

import qiln
from qiln.cli import parse
from qiln.cli.commands import inspect as inspect_command
from qiln.store.manifest import read_export, read_package, sealed
from tests.support.fuzz import fuzz, mutate_bytes, mutate_json


@pytest.mark.parametrize("kind", ["export", "package"])
def test_a_changed_manifest_is_used_or_refused(tiny_llama, tmp_path, kind):
    made = qiln.export(tiny_llama).parent if kind == "export" else qiln.compile(tiny_llama)
    folder = shutil.copytree(made, tmp_path / kind)
    path, read = folder / f"qiln-{kind}.json", read_export if kind == "export" else read_package
    original, intact = path.read_bytes(), read(folder)
    content = {name: value for name, value in json.loads(original).items() if name != "checksum"}
    arguments = parse(["inspect", str(folder)])

    def attempt(rng):
        if rng.random() < 0.25:
            path.write_bytes(mutate_bytes(rng, original))
            assert read(folder) == intact  # the checksum lets only harmless changes through
            return
        changed = mutate_json(rng, content)
        path.write_text(sealed(changed) if isinstance(changed, dict) else json.dumps(changed))
        read(folder)
        with contextlib.redirect_stdout(io.StringIO()):
            inspect_command.run(arguments)
        if kind == "package":
            with qiln.LLM(folder, threads=1, ctx_len=32, max_batch=2, prefill_chunk=8) as llm:
                llm.generate([[1, 2, 3]], qiln.Sampling(max_tokens=2))

    accepted, refused = fuzz(attempt, rounds=150)
    assert accepted and refused
