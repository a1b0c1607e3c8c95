"""A kind: the jobs that share one duration history and one first-in-first-out line."""

import math
from typing import NamedTuple

NO_SIZE = -1


class Kind(NamedTuple):
    queue: str
    priority: int
    task: str
    label: str = ""
    size_bin: int = NO_SIZE
    tenant: str = ""  # the jobs that have no tenant count as one tenant together
    refused_by: str = ""  # fingerprints of the versions of the code that could not decode them


def size_bin(size: float | None) -> int:
    """Bin a job's size by powers of two: bin b holds sizes from 2**(b-1) up to 2**b."""
    return NO_SIZE if size is None else math.frexp(size)[1] if size >= 1 else 0


def unsized(kind: Kind) -> Kind:
    return Kind(kind.queue, kind.priority, kind.task, kind.label, NO_SIZE, kind.tenant)


def untenanted(kind: Kind) -> Kind:
    return Kind(kind.queue, kind.priority, kind.task, kind.label, kind.size_bin)
