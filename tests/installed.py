"""Checks an installed Qiln, with no torch and no network: python tests/installed.py"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"


def main():
    import QEfficient
    import qiln
    from qiln.measure.quality import builtin_text

    expected = json.loads((FIXTURE / "expected.json").read_text())
    assert QEfficient.__version__ and builtin_text()
    with tempfile.TemporaryDirectory() as home:
        os.environ["QILN_HOME"] = home
        with qiln.LLM(FIXTURE / "export", weights="exact", kv="float32") as llm:
            wanted = qiln.Sampling(max_tokens=len(expected["greedy"]), ignore_eos=True)
            assert llm.generate([expected["prompt"]], wanted)[0].token_ids == expected["greedy"]
        command = ["run", FIXTURE / "export", expected["prompt"], "--max-tokens", "4", "--json"]
        printed = subprocess.check_output([sys.executable, "-m", "qiln", *command])
        assert json.loads(printed)["prompt_tokens"] > 0
    assert "torch" not in sys.modules
    print(f"qiln {qiln.__version__} works, from {Path(qiln.__file__).parent}")


if __name__ == "__main__":
    main()
