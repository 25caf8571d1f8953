"""The variables that a case or an engine sets for its workers. Secret values are never printed or stored."""

import re
from collections.abc import Mapping

from graphparity.base.errors import UsageError

Variables = dict[str, str | None]  # None unsets a variable

_SECRET_NAME = re.compile(
    r"(^|_)(SECRETS?|PASSPHRASE|CREDENTIALS?|APIKEY|ACCESS_KEY)(_|$)|PASSW(OR)?D|(^|_)(TOKEN|KEY|PAT|AUTH)$",
    re.IGNORECASE,
)
_NAMES_A_FILE = re.compile(r"_(FILE|PATH|DIR)$", re.IGNORECASE)
_SWITCH = re.compile(r"\d{1,2}|true|false|on|off|yes|no", re.IGNORECASE)  # as in QUANTIZE_PER_TOKEN=1
_URL_WITH_LOGIN = re.compile(r"\w://[^/\s]+@")


def is_secret(name: str, value: str | None) -> bool:
    if not value or _SWITCH.fullmatch(value):
        return False
    return bool(
        _URL_WITH_LOGIN.search(value) or (_SECRET_NAME.search(name) and not _NAMES_A_FILE.search(name))
    )


def without_secrets(variables: Mapping[str, str | None]) -> Variables:
    """The variables that are safe to show. A rerun takes the secret ones from its own environment."""
    return {name: value for name, value in variables.items() if not is_secret(name, value)}


def redacted(text: str, variables: Mapping[str, str | None]) -> str:
    """`text` with each secret value replaced by its variable's name."""
    for name, value in variables.items():
        if value and is_secret(name, value):
            text = text.replace(value, f"${name}")
    return text


def require_valid_variables(variables: Variables, where: str) -> None:
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + (value or ""):
            raise UsageError(f"{where}: {name!r} cannot be a variable; remove any = or NUL character")
