"""Stands in for `sgl_kernel`, which has no CPU wheel. SGLang then imports, and any native kernel raises."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not built in this environment")

    return missing
