"""`qiln rm`"""

from argparse import ArgumentParser, Namespace

from qiln.errors import OptionError
from qiln.progress import notice
from qiln.wording import size_text


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        "Your own folders, and what other programs have downloaded, are left alone. "
        "Example: qiln rm SmolLM2-360M-Instruct"
    )
    parser.add_argument("names", nargs="+", metavar="MODEL", help="a name from `qiln list`")


def run(args: Namespace) -> int:
    from qiln.pipeline.library import file_bytes, full_name, name_hint, remove_model
    from qiln.serve.models.catalogue import on_this_machine
    from qiln.serve.models.description import stored
    from qiln.store.library import source_of

    offers, chosen = on_this_machine(), {}
    by_source = {offer.source: name for name, offer in offers.items()}
    for name in args.names:  # a wrong one stops them all
        by_path = None if name in offers else by_source.get(source_of(name))
        if (full := by_path or full_name(name, offers)) is None:
            hint = name_hint(name, offers) or "; `qiln list` shows what there is"
            raise OptionError(f"there is no model {name!r}{hint}")
        chosen[full] = offers[full]
    for name, offer in chosen.items():
        model = stored(offer)
        freed, left = remove_model(model)
        notice(f"removed what Qiln made of {name}, which frees {size_text(freed)}")
        if offer.ollama:
            offer.ollama.unlink()
            notice(f"Ollama still has it, so it is still listed; `ollama rm {name}` removes it")
        elif left:
            whose = "your own" if model.is_local else "in other use, or not Qiln's download"
            notice(f"{size_text(file_bytes(left))} in {left[0].parent} stay, as they are {whose}")
    return 0
