"""What decides the results of `qiln run`, besides each line's own prompt and settings."""

from argparse import Namespace

from qiln.adapters.reader import adapter_content_key
from qiln.checkpoint.hub import Hub
from qiln.cli.flags import HUB_NAMES, checkpoint_arguments, given
from qiln.pipeline import content_key
from qiln.store.digests import digest_of

# Without ctx_len, so that a prompt that was too long can be tried again in a larger context.
_DECIDES_RESULTS = ("target", "weights", "kv", "system")


def settings_key(args: Namespace) -> str:
    """Goes by content, not by name. It downloads no model: that may run on other machines."""
    sources = checkpoint_arguments(args)
    model = content_key(args.model, Hub(**given(args, *HUB_NAMES)))
    hub = Hub(args.token, None, args.cache_dir, args.offline)  # the revision is the model's
    adapters = {
        name: adapter_content_key(source, hub)
        for name, source in sources.get("adapters", {}).items()
    }
    overrides = sources.get("config_overrides")
    return digest_of([model, adapters, overrides, given(args, *_DECIDES_RESULTS)])
