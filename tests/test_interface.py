"""interface.txt records what the user docs show of the interface, and all of it must keep working.

After documenting something new, record it with: python -m tests.test_interface
"""

import dataclasses
import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import QEfficient
import qiln
from qiln import cli, errors
from qiln.options import Options

RECORD = Path(__file__).with_name("interface.txt")
ROOT = RECORD.parents[1]
FOR_DEVELOPERS = ("architecture.md", "development.md")


def user_docs():
    pages = (page for page in ROOT.glob("docs/*.md") if page.name not in FOR_DEVELOPERS)
    return "\n".join(page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *pages))


def signature_lines(name, function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name == "self":
            continue
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind)
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"#{index}"
        plain = isinstance(parameter.default, bool | int | float | str | tuple | None)
        default = "" if parameter.default is parameter.empty else "=..."
        default = f"={parameter.default!r}" if plain else default
        yield f"{name}({stars})" if stars else f"{name}({place} {parameter.name}{default})"


def object_lines(name, value):
    yield name
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield from signature_lines(name, value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-3])
    elif inspect.isclass(value):
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        for member, attribute in inspect.getmembers(value):
            if not member.startswith("_"):
                yield from object_lines(f"{name}.{member}", attribute)
        if value not in (qiln.Generation, qiln.Piece, qiln.Result, qiln.Stats, qiln.Timings):
            yield from signature_lines(name, value.__init__)


def defined_in(module):
    for name in dir(module):
        if name in getattr(module, "__all__", ()) or not name.startswith("_"):
            value = getattr(module, name)
            own = getattr(value, "__module__", None) == module.__name__
            if name in getattr(module, "__all__", ()) or (own and not hasattr(module, "__all__")):
                yield f"{module.__name__}.{name}", value


def imported_by_docs():
    for module, names in sorted(re.findall(r"from (qiln\.[\w.]+) import ([\w, ]+)", user_docs())):
        if not module.startswith("qiln.models"):  # the guide to adding a family is for insiders
            for name in names.replace(",", " ").split():
                yield f"{module}.{name}", getattr(import_module(module), name)


def python_lines():
    found = pkgutil.walk_packages(QEfficient.__path__, "QEfficient.")
    compatible = [import_module(module.name) for module in found if "._" not in module.name]
    first_names = {}
    for names in (*map(defined_in, (qiln, errors, QEfficient, *compatible)), imported_by_docs()):
        for name, value in names:
            first = first_names.setdefault(id(value), name) if callable(value) else name
            yield from object_lines(name, value) if first == name else [name]
    yield from (f"option {field.name}" for field in dataclasses.fields(Options))


def command_lines():
    for command in cli.COMMANDS:
        for action in cli.build_parser(command)._actions:
            for word in action.option_strings or [action.dest.upper()]:
                yield f"$ qiln {command} {word}"
                yield from (f"$ qiln {command} {word} {choice}" for choice in action.choices or ())


def route_lines():
    from qiln.serve.app import create_app
    from qiln.serve.settings import ServerSettings

    with qiln.LLM(RECORD.parent / "fixtures/format-1/cpu-exact") as llm:
        schema = create_app(llm, ServerSettings(adapter_dir=RECORD.parent)).openapi()
    for path, methods in schema["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)


def current():
    return {*python_lines(), *command_lines(), *route_lines()}


def shown(lines, docs):
    """Commands, flags and routes describe themselves. A Python name must be in the docs' code.

    QEfficient's names are upstream's, so the docs list only their modules.
    """
    code = " ".join(re.findall(r"```.*?```|`[^`]*`", docs, re.DOTALL))
    words = set(re.findall(r"\w+", code.replace("-", "_").replace("__", " ")))
    listed = re.findall(r"(?:`|QEfficient)(\.[a-z_][\w.]*)", docs)
    modules = {module.removesuffix(".NAME") for module in listed}

    def is_shown(line):
        path, _, argument = line.removeprefix("option ").partition(" is a ")[0].partition("(")
        top, *names = path.split(".")
        if top == "QEfficient":
            inner = path.removeprefix(top) + "."
            is_top = not names[0].islower() or len(names) == 1
            return is_top or any(inner.startswith(f"{module}.") for module in modules)
        if line.startswith("option "):
            return top in words
        if top != "qiln":
            return True
        # An argument that is given by position may show only as its class, as `Sampling` does.
        optional = re.match(r"\S+ (\w+)=", argument)
        if optional and words.isdisjoint((optional[1], optional[1].title())):
            return False
        # Callers meet the errors and the exported classes even where the docs do not name them.
        return names[0] == "errors" or words.issuperset(set(names) - set(qiln.__all__))

    return set(filter(is_shown, lines))


def broken(recorded, found):
    """A required argument that has gained a default still serves every old caller."""
    once_required = {re.sub(r"(\((?:#\d+|keyword) \w+)=.*", r"\1)", line) for line in found}
    return recorded - found - once_required


def record(path, found):
    lines = {*path.read_text().splitlines(), *found}
    path.write_text("".join(f"{line}\n" for line in sorted(lines)))


def test_the_interface_is_the_recorded_one():
    recorded, found = set(RECORD.read_text().splitlines()), current()
    assert not broken(recorded, found), "these were released, and must keep working"
    documented = shown(found, user_docs())
    assert not documented - recorded, "record these with: python -m tests.test_interface"
    assert not recorded - shown(recorded, user_docs()), "the docs must go on showing these"


def test_only_what_the_docs_show_is_recorded():
    docs = "`llm.chat(tools=...)`, `.utils`, `max_batch`, `Sampling`; encode and cores in prose"
    wanted = {
        "qiln.LLM.chat(#1 messages)",
        "qiln.LLM.chat(keyword tools=None)",
        "qiln.LLM.chat(#2 sampling=None)",
        "option max_batch",
        "QEfficient.utils.hf_download",
        "$ qiln run --stop",
    }
    hidden = {
        "qiln.LLM.encode",
        "qiln.LLM.encode(#1 text)",
        "qiln.LLM.chat(keyword secret=None)",
        "option cores",
        "QEfficient.transformers.transform.transform",
    }
    assert shown(wanted | hidden, docs) == wanted


def test_recording_only_adds_lines(tmp_path):
    (path := tmp_path / "interface.txt").write_text("gone\nkept\n")
    record(path, {"kept", "added"})
    assert path.read_text() == "added\ngone\nkept\n"


def test_an_argument_may_gain_a_default_but_not_lose_or_change_it():
    def lines(function):
        return set(signature_lines("f", function))

    required, optional = lines(lambda a, *, b: 0), lines(lambda a=1, *, b=(): 0)
    assert not broken(required, optional)
    assert broken(optional, required) == optional
    assert broken(optional, lines(lambda a=2, *, b=(): 0)) == {"f(#0 a=1)"}
    assert broken(required, lines(lambda c=0, a=1, *, b: 0)) == {"f(#0 a)"}


if __name__ == "__main__":
    record(RECORD, shown(current(), user_docs()))
