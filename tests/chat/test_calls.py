import random

import pytest

from qiln.chat.calls import CallReader, ToolPlan

CALL = '<tool_call>\n{"name": "f", "arguments": {"u": "C"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "content", "arguments"),
    [
        ("a <tool_cal b <", "a <tool_cal b <", []),
        (CALL[:30], CALL[:30], []),
        (CALL.replace('"f"', '"unknown"'), CALL.replace('"f"', '"unknown"'), []),
        (CALL.replace('"C"', "NaN"), CALL.replace('"C"', "NaN"), []),
        (CALL.replace("C", "</tool_call>"), "", ['{"u": "</tool_call>"}']),
        (CALL.removesuffix("</tool_call>"), "", ['{"u": "C"}']),
        ('<tool_call>[{"name": "f"}, {"name": "f"}]</tool_call>', "", ["{}", "{}"]),
        (f"<tool_call>oops</tool_call>\n{CALL}", "<tool_call>oops</tool_call>", ['{"u": "C"}']),
    ],
)
def test_however_the_text_is_cut_what_is_no_call_stays_text(text, content, arguments):
    rng = random.Random(0)
    for count in (0, 3, 3, 3, len(text)):
        reader = CallReader(ToolPlan({"f"}, None, tagged=True))
        cuts = [0, *sorted(rng.sample(range(len(text)), count)), len(text)]
        sent = "".join(reader.feed(text[cuts[i] : cuts[i + 1]]) for i in range(count + 1))
        rest, calls = reader.finish()
        assert (sent + rest, [call["function"]["arguments"] for call in calls]) == (
            content,
            arguments,
        )
