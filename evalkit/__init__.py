"""Test prompts like code.

A `Suite` holds cases, the task under test and the scorers that grade its outputs. `Suite.run`
measures it, `Suite.accept` records a baseline, and `Suite.check` tests for a regression.

Examples:
    >>> import evalkit as ek
    >>> cases = [{"input": "hello", "expected": "HELLO"}]
    >>> suite = ek.Suite(cases, task=lambda input: input.upper(), scorers=[ek.exact()])
    >>> suite.run().pass_rate
    1.0
"""

from evalkit._utils.file_access import install_audit_hook as _install_audit_hook

__version__ = "0.2.0"

_install_audit_hook()  # now, to see the files that a scorer's module reads when it is imported

# __init__.pyi lists the public names, one per line, as `from MODULE import NAME as NAME`.
# Each is imported on first access, which keeps `import evalkit` fast.
with open(f"{__file__}i", encoding="utf-8") as _stub:  # noqa: PTH123 (pathlib is slow to import)
    _import_lines = [line.split() for line in _stub if line.startswith("from ")]
_MODULES_BY_PUBLIC_NAME = {tokens[-1]: tokens[1] for tokens in _import_lines}
__all__ = sorted(_MODULES_BY_PUBLIC_NAME)


def __getattr__(name: str) -> object:
    """Import a public name on first access, and cache it as a module attribute."""
    if name not in _MODULES_BY_PUBLIC_NAME:
        raise AttributeError(f"module 'evalkit' has no attribute {name!r}")
    module = __import__(_MODULES_BY_PUBLIC_NAME[name], fromlist=[name])
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
