"""Pictures and recordings as they come in, and subtitles as they go out."""

import html
import io
import re

import numpy as np
import pytest

from qiln.llm.transcribe import subtitles
from qiln.llm.transcribe.results import Segment
from qiln.media.audio.reading import Recording
from qiln.media.pictures import FORMATS, open_picture
from tests.support.audio import bursts, encoded
from tests.support.fuzz import fuzz, mutate_bytes
from tests.vision.kits import picture

SOUNDS = {
    "wav": "pcm_s16le",
    "caf": "pcm_f32le",
    "aiff": "pcm_s16be",
    "flac": "flac",
    "mp3": "libmp3lame",
    "adts": "aac",
    "ipod": "aac",
    "ogg": "libopus",
    "webm": "libopus",
    "asf": "mp2",
    "mpegts": "mp2",
}
SCRAPS = (
    "a",
    "7",
    " ",
    "\n",
    "\r",
    "\u2028",
    "-",
    "--",
    ">",
    "->",
    "-->",
    "<b",
    "{\\",
    "&",
    "&lt;",
)
CUE = r"(\d\d:\d\d:\d\d.\d{3}) --> (\d\d:\d\d:\d\d.\d{3})\n(.*)\n\n"


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_a_changed_picture_is_opened_or_refused():
    files = []
    for format, mode in [(f, "RGB") for f in FORMATS] + [("PNG", "P"), ("TIFF", "LA")]:
        image, file = picture(24, 16).convert(mode), io.BytesIO()
        (exif := image.getexif())[0x112] = 6  # to be turned
        image.save(file, format, exif=exif)
        files.append(file.getvalue())

    def attempt(rng):
        opened = open_picture(mutate_bytes(rng, rng.choice(files), within=rng.choice((60, 400))))
        assert opened.mode == "RGB" and all(opened.size)

    assert all(fuzz(attempt, rounds=200))


def test_a_changed_recording_is_read_or_refused():
    files = [encoded(bursts(0.4), *kind) for kind in SOUNDS.items()]

    def attempt(rng):
        data = mutate_bytes(rng, rng.choice(files), within=rng.choice((60, 600, None)))
        recording = Recording(data, most_seconds=20)
        assert all(np.isfinite(block).all() for block in recording.blocks())
        assert recording.expected is None or recording.expected >= 0

    assert all(fuzz(attempt, rounds=100))


def test_no_text_breaks_out_of_its_cue():
    def attempt(rng):
        texts = ["x" + "".join(rng.choices(SCRAPS, k=rng.randrange(6))) for _ in range(3)]
        segments = [Segment(n * 59.9996, n * 1800.0, text) for n, text in enumerate(texts)]
        srt, vtt = subtitles.srt(segments), subtitles.vtt_cues(segments)
        assert re.fullmatch(rf"(\d\n{CUE}){{3}}", srt) and re.fullmatch(f"({CUE}){{3}}", vtt)
        assert srt.count("-->") == vtt.count("-->") == 3 and not re.search(r"<b|{\\", srt + "\n")
        said = [html.unescape(cue[2]).split() for cue in re.findall(CUE, vtt)]
        assert said == [text.split() for text in texts]

    fuzz(attempt, rounds=500, refusals=())
