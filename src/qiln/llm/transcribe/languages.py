"""Languages by their codes, as Whisper has them, and by their names in English."""

import re
from collections.abc import Collection
from reprlib import repr as brief

from qiln.errors import RequestError
from qiln.wording import suggestion

_TABLE = """
af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian,
bg bulgarian, bn bengali, bo tibetan, br breton, bs bosnian, ca catalan, cs czech, cy welsh,
da danish, de german, el greek, en english, es spanish, et estonian, eu basque, fa persian,
fi finnish, fo faroese, fr french, gl galician, gu gujarati, ha hausa, haw hawaiian, he hebrew,
hi hindi, hr croatian, ht haitian creole, hu hungarian, hy armenian, id indonesian, is icelandic,
it italian, ja japanese, jw javanese, ka georgian, kk kazakh, km khmer, kn kannada, ko korean,
la latin, lb luxembourgish, ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy, mi maori,
mk macedonian, ml malayalam, mn mongolian, mr marathi, ms malay, mt maltese, my myanmar, ne nepali,
nl dutch, nn nynorsk, no norwegian, oc occitan, pa punjabi, pl polish, ps pashto, pt portuguese,
ro romanian, ru russian, sa sanskrit, sd sindhi, si sinhala, sk slovak, sl slovenian, sn shona,
so somali, sq albanian, sr serbian, su sundanese, sv swedish, sw swahili, ta tamil, te telugu,
tg tajik, th thai, tk turkmen, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek,
vi vietnamese, yi yiddish, yo yoruba, yue cantonese, zh chinese
"""
NAMES = dict(entry.strip().split(" ", 1) for entry in _TABLE.split(","))
_CODES = {name: code for code, name in NAMES.items()} | {
    "jv": "jw", "nb": "no", "fil": "tl", "filipino": "tl", "mandarin": "zh", "burmese": "my",
}  # fmt: skip


def language_code(given: str, known: Collection[str], model: str) -> str:
    """One of the `known` codes, from a code, a locale such as pt-BR, or a name."""
    for spelt in (given.lower(), re.split("[-_]", given.lower())[0]):
        for code in (spelt, _CODES.get(spelt)):
            if code is not None and code in known:
                return code
    hint = suggestion(given.lower(), (NAMES[code] for code in known if code in NAMES))
    hint = hint or f"; give a code such as {', '.join(list(known)[:3])}, or leave it out"
    raise RequestError(f"{model} does not know the language {brief(given)}{hint}")
