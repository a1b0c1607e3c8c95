"""Options have moved to `sooner.core.options`."""

from sooner.core.options import RetryOn as RetryOn
from sooner.core.options import TaskConfig as TaskConfig
