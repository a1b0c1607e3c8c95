"""Loading the app that `MODULE:APP` names, and looking at what that has imported."""

import hashlib
import sys
import traceback
import zlib
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from sooner.client.app import App
from sooner.codec.calls import Codec
from sooner.codec.secrets import ciphers
from sooner.errors import InvalidInput


def load_app(reference: str, url: str | None = None) -> App:
    """Import an app from the current folder or the path. A `url` replaces its own store."""
    module_name, _, attribute = reference.partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    if module_name.endswith(".py") or "/" in module_name:
        module_name = _import_name(Path(module_name.removesuffix(".py")).absolute()) or module_name
    attribute = attribute or "app"
    if not all(part.isidentifier() for part in [*module_name.split("."), attribute]):
        raise InvalidInput(f"expected MODULE:APP, like shop.tasks:app, got {reference!r}")
    try:
        module = import_module(module_name)
    except Exception as error:
        raise InvalidInput(_why_not(module_name, error)) from error

    app = getattr(module, attribute, None)
    if not isinstance(app, App):
        found = f"is a {type(app).__name__}, not a sooner.App" if app else "does not exist"
        apps = [name for name, value in vars(module).items() if isinstance(value, App)]
        hint = f": try {module_name}:{apps[0]}" if apps else ""
        raise InvalidInput(f"{module_name}:{attribute} {found}{hint}")
    if url is not None:
        app.use(url)
    return app


def refuse_green_threads() -> None:
    """Refuse gevent and eventlet. Workers and servers block in calls that would hang them."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent and gevent.is_module_patched("threading"):
        library = "gevent"
    elif eventlet and any(map(eventlet.is_monkey_patched, ("thread", "select"))):
        library = "eventlet"
    else:
        return
    raise InvalidInput(
        f"{library} has patched the standard library, and this command needs real threads: patch"
        " in your web server's entry point, not in what the tasks import. To run more jobs at once,"
        " raise a worker's --slots"
    )


def fingerprint(codecs: Mapping[str, Codec]) -> str:
    """Hash the loaded code and the keys' ids. Workers with one hash can decode the same jobs.

    Signatures alone would miss a changed validator or library, so all loaded source counts too. If
    equal code hashes differently, a job that one worker cannot decode is just tried on another.
    """
    shapes = {task: codec.shape() for task, codec in sorted(codecs.items())}
    sources = {}
    for name, module in sorted(sys.modules.copy().items()):
        if name.partition(".")[0] not in sys.stdlib_module_names:
            with suppress(Exception):  # An entry may have no file, or not even be a module.
                if (file := object.__getattribute__(module, "__file__")).endswith(".py"):
                    sources[name] = zlib.crc32(Path(file).read_bytes())
    return hashlib.blake2b(
        repr((shapes, sources, sorted(ciphers()))).encode(), digest_size=5
    ).hexdigest()


def _import_name(file: Path) -> str | None:
    """Turn src/shop/tasks.py into shop.tasks, as producers import it, so that task names match."""
    roots = {Path(entry).absolute() for entry in sys.path}
    root = next((folder for folder in file.parents if folder in roots), None)
    return ".".join(file.relative_to(root).parts) if root else None


def _why_not(module: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
        return f"there is no module {module!r} in {Path.cwd()} or on the Python path"
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"cannot import {module}: {type(error).__name__}: {error}{place}"
