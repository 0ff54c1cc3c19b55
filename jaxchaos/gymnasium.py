"""Importing this module registers the built-in tasks with Gymnasium, in any import order.

`import jaxchaos` registers them only if Gymnasium is already imported.
"""

from jaxchaos.core.gymnasium_ids import register_tasks
from jaxchaos.core.optional_imports import import_optional

import_optional("gymnasium", extra="gymnasium")
register_tasks()
