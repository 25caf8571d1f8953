"""An op whose extension was not built, as its module found out before any check began."""

try:
    import fused_extension
except ImportError:
    fused_extension = None


def double(x):
    return fused_extension.double(x) if fused_extension else x + x


def unrelated(x):
    return x + x
