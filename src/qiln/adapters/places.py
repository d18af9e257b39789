"""The places in a model that an adapter can change, by the paths that PEFT gives them."""

import re

import numpy as np

from qiln.adapters.tensors import Array
from qiln.info import ModelInfo, NormSite, Site

LAYER = re.compile(r"\.(\d{1,9})\.")


class Places:
    def __init__(self, info: ModelInfo) -> None:
        self.info, self.names = info, info.module_names
        self.sites: dict[str, list[Site]] = {}
        for site in info.sites:
            self.sites.setdefault(self.names.canonical(site.module), []).append(site)
        self.norms: dict[str, list[NormSite]] = {}
        for norm in info.norms:
            self.norms.setdefault(self.names.canonical(norm.module), []).append(norm)
        self.embedding = next((site for site in info.sites if site.embedding), None)
        self.head = next((site for site in info.sites if site.name == "head"), None)

    def __contains__(self, path: object) -> bool:
        return path in self.sites or path in self.norms

    def path_of(self, site: Site) -> str:
        return self.names.canonical(site.module)

    @property
    def tied(self) -> bool:
        """Whether the embedding and the head are one table."""
        prints = [s.fingerprint.partition(" ")[0] for s in (self.embedding, self.head) if s]
        return len(prints) == 2 and prints[0] == prints[1] != ""


def layer_of(path: str) -> int:
    found = LAYER.search(path)
    return int(found[1]) if found else -1


def share_of(site: Site, values: Array) -> Array:
    """The site's share of something that has a row for each of its module's outputs."""
    if site.rows == ((0, site.module_outputs),):
        return values  # all of them, also if an adapter has changed their number
    runs = [values[start:stop] for start, stop in site.rows]
    return runs[0] if len(runs) == 1 else np.concatenate(runs)
