import io

from qiln.cli import main
from tests.support.scripted import THOUGHT, agent_checkpoint


def test_qiln_chat_keeps_reasoning_out_of_the_answer(tmp_path, monkeypatch, capsys):
    model = str(agent_checkpoint(tmp_path / "model"))
    for flags, thinks in (([], True), (["--reasoning-effort", "none"], False)):
        monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
        assert main(["chat", model, "--weights", "exact", "--recommended-sampling", *flags]) == 0
        out, err = capsys.readouterr()
        assert out.startswith("<tool_call>") and (THOUGHT in err) == thinks
