"""Whether the installed torch and transformers are recent enough. It imports neither."""

from importlib.metadata import PackageNotFoundError, version

from graphparity.errors import Unavailable

OLDEST = {"torch": (2, 11), "transformers": (5, 17)}


def require_versions() -> None:
    for package, oldest in OLDEST.items():
        try:
            found = version(package)
        except PackageNotFoundError:
            found = None
        if found is None or tuple(map(int, found.split(".")[:2])) < oldest:
            needed = f"{package} {oldest[0]}.{oldest[1]} or later"
            raise Unavailable(f"in-process modes need {needed}, and found {found or 'none'}; install it")
