"""`qiln serve`."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qiln.cli.flags import add_model_flags, duration, given, llm_arguments, size
from qiln.cli.replies import add_format_flag
from qiln.errors import OptionError, UnsupportedError
from qiln.progress import notice, warn
from qiln.serve.hosts import names_for
from qiln.serve.settings import ServerSettings
from qiln.wording import install_command

if TYPE_CHECKING:
    from qiln.serve.models.offer import Offer
    from qiln.serve.models.pool import Pool

_HOST, _PORT = "127.0.0.1", 8000
_ON_DEMAND = ("keep_alive", "max_memory", "allow_pull")
# These describe one checkpoint, so among several they are the first one's.
_FIRST_MODELS_OWN = (
    "adapters",
    "chat_template",
    "config_overrides",
    "revision",
    "speculate",
    "draft_tokens",
)


def add_arguments(parser: ArgumentParser) -> None:
    default = ServerSettings()
    add = parser.add_argument_group("server").add_argument
    add("--host", help=f"the address to listen on (default: {_HOST})")
    add("--port", type=int, help=f"0 picks a free one (default: {_PORT}; Ollama's is 11434)")
    add("--config", metavar="FILE", help="a qiln.toml, with aliases and each model's settings")
    add("--api-key", metavar="KEY", help="require this key (default: QILN_API_KEY)")
    add(
        "--key",
        action="append",
        metavar="NAME=KEY",
        help="accept this key too, with a cache, a store and a share of its own; repeatable",
    )
    add("--served-model-name", metavar="NAME", help="the first model's name (default: MODEL)")
    add(
        "--adapter-dir",
        type=Path,
        metavar="FOLDER",
        help="let clients load and unload adapters, from within this folder only",
    )
    add(
        "--log-prompts",
        action="store_true",
        default=None,
        help="write each request's prompt to the log",
    )
    add(
        "--allow-origin",
        dest="allowed_origins",
        action="append",
        metavar="ORIGIN",
        help="let web pages of this origin call the server (CORS); * is any; repeatable",
    )
    add(
        "--allow-host",
        dest="allowed_hosts",
        action="append",
        metavar="NAME",
        help="also answer to this name in the Host header, as behind a proxy; * is any; repeatable",
    )
    add(
        "--no-recommended-sampling",
        dest="recommended_sampling",
        action="store_false",
        default=None,
        help="do not fill what a request leaves out from the model's generation_config.json",
    )
    add(
        "--no-page",
        dest="page",
        action="store_false",
        default=None,
        help="do not serve the page at /, on which models can be tried in a browser",
    )
    add_format_flag(add)

    about = "With no MODEL, all that `qiln list` shows is offered, and loaded when asked for."
    add = parser.add_argument_group("models on demand", about).add_argument
    add("--keep-alive", type=duration, metavar="TIME", help="unload after this idle time (10m)")
    add("--max-memory", type=size, metavar="SIZE", help="for all models (default: 80%% of RAM)")
    add("--allow-pull", action="store_true", default=None, help="let clients download models")

    add = parser.add_argument_group("limits").add_argument
    for name, kind, meaning in (
        ("max_body_bytes", int, "a larger request gets 413"),
        ("max_picture_bytes", int, "what a request's pictures may take beyond that, in base64"),
        ("max_audio_bytes", int, "the largest upload of a recording"),
        ("max_audio_seconds", float, "the longest recording, once it is decoded"),
        ("max_queue", int, "completions that may wait behind a full batch; more get 429"),
        ("stall_seconds", float, "/health fails when one step lasts longer"),
        ("drain_seconds", float, "how long requests may go on after SIGTERM"),
        ("client_timeout_seconds", float, "a client that stops sending or reading is then dropped"),
        ("max_stored_bytes", int, "the memory for responses that previous_response_id can name"),
    ):
        flag = "--" + name.replace("_", "-")
        add(flag, type=kind, metavar="N", help=f"{meaning} (default: {getattr(default, name):.0f})")

    add = parser.add_argument_group("several machines").add_argument
    add("--ray", metavar="ADDRESS", help="run as Ray Serve replicas on this cluster")
    add("--replicas", type=int, metavar="N", help="with --ray (default: as many as fit)")
    add_model_flags(parser, several=True)
    parser.epilog = "example: qiln serve HuggingFaceTB/SmolLM2-360M-Instruct --adapter sql=./sql"


def run(args: Namespace) -> int:
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client", "python_multipart"))):
        raise UnsupportedError(f"the server's libraries are missing: {install_command('serve')}")
    from qiln.serve.models.catalogue import Catalogue
    from qiln.serve.models.config import check_arguments, read_config

    config = read_config(args.config) if args.config else None
    host, port, settings = _server(args, config.server if config else {})
    flags = llm_arguments(args)
    del flags["model"]
    firsts = {name: flags.pop(name) for name in _FIRST_MODELS_OWN if name in flags}
    _check_use(args, settings, firsts)
    if config and args.model and (idle := [name for name in _ON_DEMAND if name in config.server]):
        notice(f"the models that are named stay loaded, so server.{idle[0]} has no effect")
    check_arguments(flags)
    catalogue = Catalogue(config, flags)
    offers = [catalogue.named(model) for model in args.model]
    offers[:1] = [offer.given(firsts) for offer in offers[:1]]
    if args.ray is not None:
        _serve_on_ray(args, host, port, settings, offers)
        return 0
    from qiln.serve.models.bases import on_their_bases
    from qiln.serve.models.loading import open_models
    from qiln.serve.models.pool import Pool
    from qiln.serve.process import bind, run_server

    with bind(host, port) as listener, ExitStack() as opened:
        models = open_models(on_their_bases(offers), flags, opened)
        pool = Pool(settings, models, None if offers else catalogue)
        opened.callback(pool.close)
        _mention_missing_decoder(pool)
        run_server(pool, settings, listener)
    return 0


def _mention_missing_decoder(pool: "Pool") -> None:
    from qiln.media.audio.reading import require_decoder

    try:
        require_decoder()
    except UnsupportedError as error:
        for listed in pool.listed():  # Ollama's models are slow to describe, and none hears
            if not listed.offer.ollama and "transcribe" in listed.abilities.tasks:
                warn(f"{listed.name} cannot take recordings; {error}")
                return


def _server(args: Namespace, configured: Mapping[str, Any]) -> tuple[str, int, ServerSettings]:
    """A flag wins over the environment, and that over the config file."""
    chosen = {"host": _HOST, "port": _PORT, **configured}
    if "QILN_API_KEY" in os.environ:
        chosen["api_key"] = os.environ["QILN_API_KEY"]
    chosen |= given(args, "host", "port", *(field.name for field in fields(ServerSettings)))
    if args.key:
        named = dict(each.partition("=")[::2] for each in args.key)
        if len(named) < len(args.key) or not all(named.values()):  # quoting one might show a key
            raise OptionError("--key takes NAME=KEY, with another name each time")
        chosen["api_keys"] = {**chosen.get("api_keys", {}), **named}
    host, port = chosen.pop("host"), chosen.pop("port")
    if not 0 <= port <= 65535:
        raise OptionError(f"--port must be from 0 to 65535, not {port}")
    chosen["allowed_hosts"] = names_for(host, chosen.get("allowed_hosts", ()))
    return host, port, ServerSettings(**chosen)


def _check_use(args: Namespace, settings: ServerSettings, firsts: Mapping[str, Any]) -> None:
    if len(set(args.model)) < len(args.model):
        raise OptionError("a MODEL is named twice; name each once")
    if args.ray is not None and len(args.model) != 1:
        raise OptionError("--ray serves one model; name one, or leave --ray out")
    if args.ray is None and args.replicas is not None:
        raise OptionError("--replicas needs --ray ADDRESS; on one machine, one engine is fastest")
    if args.model and (idle := given(args, *_ON_DEMAND)):
        raise OptionError(f"{_flag(min(idle))} is for models on demand; name no MODEL, or drop it")
    if not args.model and (
        own := [*firsts, *["served_model_name"] * bool(settings.served_model_name)]
    ):
        raise OptionError(f"{_flag(own[0])} is about one model; name it, or use --config")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-").replace("adapters", "adapter").replace("rides", "ride")


def _serve_on_ray(
    args: Namespace, host: str, port: int, settings: ServerSettings, offers: "list[Offer]"
) -> None:
    [offer] = offers
    if offer.ollama or offer.aliases or offer.sampling or offer.system:
        raise OptionError("--ray takes no aliases, system prompt or sampling, nor Ollama's models")
    from qiln.cluster.replicas import serve_until_signalled

    settings = replace(settings, served_model_name=settings.served_model_name or offer.name)
    serve_until_signalled(args.ray, host, port, settings, replicas=args.replicas, **offer.arguments)
