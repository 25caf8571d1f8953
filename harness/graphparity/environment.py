"""The variables that a case or an engine sets for its workers. Secret values are never printed or stored."""

import os
import re
from collections.abc import Mapping

Variables = dict[str, str | None]  # None unsets a variable

_SECRET_NAME = re.compile(
    r"(^|_)(SECRETS?|PASSPHRASE|CREDENTIALS?|APIKEY|ACCESS_KEY)(_|$)|PASSW(OR)?D|(^|_)(TOKEN|KEY|PAT|AUTH)$",
    re.IGNORECASE,
)
_NAMES_A_FILE = re.compile(r"_(FILE|PATH|DIR)$", re.IGNORECASE)
_SWITCH = re.compile(r"\d{1,4}|true|false|on|off|yes|no", re.IGNORECASE)  # as in QUANTIZE_PER_TOKEN=1
_URL_WITH_LOGIN = re.compile(r"\w://[^/\s]+@")
_SETTING = re.compile(r"""(\b([A-Z][A-Z0-9_]+)(?:=|["']\s*:\s*)["']?)([^\s"']+)""")
_SHORTEST_SEARCHED = 8  # a shorter value, such as "test", would be found in other words


def is_secret(name: str, value: str | None) -> bool:
    if not value or _SWITCH.fullmatch(value):
        return False
    return bool(
        _URL_WITH_LOGIN.search(value) or (_SECRET_NAME.search(name) and not _NAMES_A_FILE.search(name))
    )


def without_secrets(variables: Mapping[str, str | None]) -> Variables:
    """What may be shown: each secret is written as `$NAME`, which a worker reads from its environment."""
    return {name: f"${name}" if is_secret(name, value) else value for name, value in variables.items()}


def redacted(text: str, variables: Mapping[str, str | None] = os.environ) -> str:
    """`text` without these variables' secrets, or any that it sets itself, as in NAME=value."""
    for name, value in variables.items():
        if value and len(value) >= _SHORTEST_SEARCHED and is_secret(name, value):
            text = text.replace(value, f"${name}")
    return _SETTING.sub(
        lambda set_: set_[1] + f"${set_[2]}" if is_secret(set_[2], set_[3]) else set_[0], text
    )
