"""The variables that a case or an engine sets for its workers. Only a harmless value is printed or stored."""

import os
import re
from collections.abc import Mapping

from graphparity.outside import SETTING_PREFIXES

Variables = dict[str, str | None]  # None unsets a variable

HIDDEN = "GRAPHPARITY_HIDDEN"  # tells a worker the names of those that its messages must not show

_SECRET_NAME = re.compile(
    r"(^|_)(SECRETS?|PASSPHRASE|CREDENTIALS?|APIKEY|ACCESS_KEY)(_|$)|PASSW(OR)?D|(^|_)(TOKEN|KEY|PAT|AUTH)$",
    re.IGNORECASE,
)
_SUSPECT_NAME = re.compile(
    r"SECRET|PASSW|CRED|AUTHORI[SZ]ATION|WEBHOOK|HEADER|_PWD|KEYS?\d*(_|$)|TOKEN\d*(_|$)"
    r"|(^|_)(PAT|AUTH|PASS|PW|PIN|COOKIE|BEARER|DSN)\d*(_|$)",
    re.IGNORECASE,
)
_NAMES_A_FILE = re.compile(r"_(FILE|PATH|DIR)$", re.IGNORECASE)  # which holds the secret, and is none
_WORD = re.compile(r"[A-Za-z]{0,16}\d{0,4}[a-z]?")  # as in FLASH_ATTN or sm90a. A key has longer runs.
_NAMES_A_PLACE = re.compile(
    r"(^|_)(FILE|PATH|DIR|HOME|ROOT)$|^(PYTHONPATH|LD_PRELOAD|TMPDIR)$", re.IGNORECASE
)
_NAMES_A_SETTING = re.compile(
    r"(^|_)(BACKEND|MODE|IMPL|KERNELS?|VARIANT|LEVEL|DTYPE|DEVICES?|ARCH|PLUGINS)$|^(CC|CXX|C(XX)?FLAGS)$"
)
_SWITCH = re.compile(r"\d{1,4}|true|false|on|off|yes|no", re.IGNORECASE)  # as in QUANTIZE_PER_TOKEN=1
_SHORTEST_SEARCHED = 8  # a shorter value, such as "test", would be found in other words
# Too short for a password, or a list of numbers.
_PLAIN_VALUE = re.compile(r"[\w.+-]{1,7}|\d{1,6}([,.:]\d{1,6})+")
_URL_WITH_LOGIN = re.compile(r"\w://[^/\s]+@")
_SETTING = re.compile(r"""(\b([A-Z][A-Z0-9_]+)(?:=|["']\s*:\s*)["']?)([^\s"']+)""")


def is_secret(name: str, value: str | None) -> bool:
    """Whether it is known to be one. Many are not known, so `is_hidden` decides what is shown."""
    if not value or _SWITCH.fullmatch(value):
        return False
    return bool(
        _URL_WITH_LOGIN.search(value) or (_SECRET_NAME.search(name) and not _NAMES_A_FILE.search(name))
    )


def is_hidden(name: str, value: str | None) -> bool:
    """A value is shown only if it is known to be harmless."""
    if not value or _is_suspect(name, value):
        return bool(value)
    if _PLAIN_VALUE.fullmatch(value) or (_NAMES_A_PLACE.search(name) and "://" not in value):
        return False
    is_setting = _NAMES_A_SETTING.search(name) or name.startswith(SETTING_PREFIXES)
    return not (is_setting and all(map(_WORD.fullmatch, re.split(r"[\W_]+", value))))


def _is_suspect(name: str, value: str) -> bool:
    is_named = _SUSPECT_NAME.search(name) and not (_NAMES_A_FILE.search(name) or _SWITCH.fullmatch(value))
    return bool(is_named) or is_secret(name, value)


def without_secrets(variables: Mapping[str, str | None]) -> Variables:
    """What may be shown: any other value is written as `$NAME`, which a worker reads from the shell."""
    return {name: f"${name}" if is_hidden(name, value) else value for name, value in variables.items()}


def redacted(text: str, variables: Mapping[str, str | None] = os.environ) -> str:
    """`text` without these variables' secrets, or any that it sets itself, as in NAME=value."""
    hidden = (variables.get(HIDDEN) or "").split("=")
    for name, value in variables.items():
        if value and len(value) >= _SHORTEST_SEARCHED and (name in hidden or _is_suspect(name, value)):
            text = text.replace(value, f"${name}")

    def shown(setting: re.Match[str]) -> str:
        is_own = "=" not in setting[1]  # in a mode's `env`, and not in some program's output
        return (
            setting[1] + f"${setting[2]}"
            if (is_hidden if is_own else _is_suspect)(*setting.group(2, 3))
            else setting[0]
        )

    return _SETTING.sub(shown, text)
