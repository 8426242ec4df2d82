"""A config value or a stored one, as tables, reports and MLflow show it."""

import json
from typing import Any


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
