"""`qiln transcribe`: the text of recordings."""

import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from importlib import import_module
from time import perf_counter
from typing import TYPE_CHECKING, Any

from qiln.cli.flags import add_model_flags, given, llm_arguments, put_base_in_place
from qiln.cli.replies import utf8, write_utf8
from qiln.cli.streams import print_error
from qiln.cli.terminal import print_text
from qiln.errors import OptionError, QilnError
from qiln.progress import Lines, notice, shows_bars, warn
from qiln.wording import clock_text

if TYPE_CHECKING:
    from qiln.batch.speech.files import AudioFile
    from qiln.batch.speech.writing import Format
    from qiln.llm.transcribe.results import Transcript
    from qiln.llm.transcribe.transcriber import Progress

_BAR = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add(
        "--output",
        metavar="FILE|FOLDER/",
        help="a .txt, .srt, .vtt, .json, .jsonl or table, or a folder for a file each; "
        "saved results are kept",
    )
    add(
        "--format",
        choices=("text", "srt", "vtt", "json"),
        help="for standard output or a folder (default: text)",
    )
    add(
        "--timestamps",
        choices=("segment", "word", "none"),
        help="also shows them in text and tables (default: segment, not shown there)",
    )
    add = parser.add_argument_group("listening").add_argument
    add("--language", metavar="CODE", help="such as de or german (default: detected)")
    add("--task", choices=("transcribe", "translate"), help="translation is into English")
    add("--prompt", type=utf8, metavar="TEXT", help="names and spellings to expect")
    add("--temperature", type=float, metavar="T", help="default: 0, and more where that fails")
    add(
        "--no-skip-silence",
        dest="skip_silence",
        action="store_false",
        default=None,
        help="write whatever the model makes of silence and noise",
    )
    add("--use-adapter", metavar="NAME", help="which --adapter listens (default: the only one)")
    add_model_flags(parser)
    parser.add_argument("files", metavar="FILE...", nargs="+", help="or a folder; - is stdin")
    parser.epilog = "example: qiln transcribe openai/whisper-base talk.mp3 --output talk.srt"


def run(args: Namespace) -> int:
    from qiln.adapters.choice import choose_adapter
    from qiln.batch.speech.files import destinations, find_files
    from qiln.batch.speech.run import SpeechRun
    from qiln.batch.speech.writing import Format
    from qiln.llm.transcribe.settings import Settings
    from qiln.media.audio.reading import require_decoder

    require_decoder()
    write_utf8()
    shown = None if args.timestamps == "none" else args.timestamps
    settings = Settings(
        **given(args, "language", "task", "prompt", "temperature", "skip_silence"),
        timestamps=shown if args.timestamps else "segment",
    )
    with ExitStack() as opened:
        planned = destinations(find_files(args.files, opened), args.output, args.format)
        format = Format(planned[0].format, shown, several=len(planned[0].files) > 1)
        if format.name in ("srt", "vtt") and args.timestamps == "none":
            raise OptionError("subtitles need times; leave out --timestamps none")
        if format.name == "parquet":
            import_module("qiln.batch.tables.parquet")  # fail now, and not when the work is done
        put_base_in_place(args)
        arguments = llm_arguments(args)
        adapter = choose_adapter(arguments.get("adapters", ()), args.use_adapter)
        printer = _Printer(None if args.output else format, opened)
        SpeechRun(arguments, settings, adapter, format, printer).run(planned)
    printer.sum_up()
    return 2 if printer.failed else 0


class _Printer:
    """Shows the progress, and the transcripts that go to no file."""

    def __init__(self, format: "Format | None", opened: ExitStack) -> None:
        self._format, self._opened = format, opened
        self._reached: dict[AudioFile, float] = {}
        self._printed: dict[AudioFile, int] = {}
        self._began, self._seconds, self._at = perf_counter(), 0.0, 0.0
        self._bar: Any = None
        self._languages: Counter[str] = Counter()
        self._lines = Lines()
        self.done = self.kept = self.failed = 0

    def expect(self, lengths: "Mapping[AudioFile, float | None]") -> None:
        self._lengths = {file: seconds or 0.0 for file, seconds in lengths.items()}
        self._total = sum(self._lengths.values()) if all(lengths.values()) else 0.0

    def begin(self) -> None:
        if not shows_bars():
            return
        from tqdm import tqdm

        shape = _BAR if self._total else "{desc} [{elapsed}]"
        bar = tqdm(total=self._total or None, initial=self._at, leave=False, bar_format=shape)
        self._bar = self._opened.enter_context(bar)
        self._draw()

    def advance(self, file: "AudioFile", window: "Progress") -> None:
        if self._format:
            before = self._printed.get(file)
            opening = self._format.opening(file.name) if before is None else ""
            self._print(opening + self._format.part(window.segments, before or 0))
            self._printed[file] = (before or 0) + len(window.segments)
        self._reach(file, window.seconds)

    def end(self, file: "AudioFile", outcome: "Transcript | QilnError | None") -> None:
        self._clear()
        if outcome is None:
            self.kept += 1
        elif isinstance(outcome, QilnError):
            self.failed += 1
            print_error(str(outcome))
        else:
            self.done, self._seconds = self.done + 1, self._seconds + outcome.duration
            self._languages.update(filter(None, [outcome.language]))
            if self._format:
                self._print(self._format.closing(file.name, outcome))
            if outcome.notice:
                warn(outcome.notice)
            if not outcome.text:
                notice(f"no speech was heard in {file.name}")
        self._reach(file, self._lengths.get(file, 0.0))

    def sum_up(self) -> None:
        kept = f", {self.kept} kept from before" if self.kept else ""
        spoken = ", ".join(code for code, _ in self._languages.most_common())
        sound = f"{clock_text(self._seconds)} of sound{f' in {spoken}' if spoken else ''}"
        notice(
            f"{self.done} transcribed ({sound}){kept}, "
            f"{self.failed} failed, in {perf_counter() - self._began:.1f} s"
        )

    def _reach(self, file: "AudioFile", seconds: float) -> None:
        more = max(seconds - self._reached.get(file, 0.0), 0.0)
        self._reached[file], self._at = self._reached.get(file, 0.0) + more, self._at + more
        self._draw()

    def _draw(self) -> None:
        if self._bar is not None:
            self._bar.n = min(self._at, self._total or self._at)  # a header can be a little short
            whole = f" of {clock_text(self._total)}" if self._total else ""
            self._bar.set_description_str(clock_text(self._bar.n) + whole)

    def _clear(self) -> None:
        if self._bar is not None:
            self._bar.clear()

    def _print(self, text: str) -> None:
        self._clear()
        print_text(text.encode("utf-8", "backslashreplace").decode(), sys.stdout)
