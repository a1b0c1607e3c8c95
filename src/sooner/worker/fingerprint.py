"""A short name for the version of the code that a worker runs."""

import hashlib
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sooner.codec.codecs import Codec


def fingerprint(codecs: Mapping[str, Codec]) -> str:
    """Workers with one fingerprint understand the same calls.

    Signatures alone would miss a changed validator or library, so all loaded source counts too.
    To tell equal code apart does no harm: each version just tries a job once.
    """
    shapes = {task: codec.shape() for task, codec in sorted(codecs.items())}
    sources = {}
    for name, module in sorted(sys.modules.copy().items()):
        if name.partition(".")[0] not in sys.stdlib_module_names:
            with suppress(Exception):  # not every module has a file, or is even a module
                if (file := object.__getattribute__(module, "__file__")).endswith(".py"):
                    sources[name] = zlib.crc32(Path(file).read_bytes())
    return hashlib.blake2b(repr((shapes, sources)).encode(), digest_size=5).hexdigest()
