"""Everything that imports Flower. Importing this package first switches off Flower's calls home."""

import os
from importlib.util import find_spec

from fedkeel.errors import InputError

if find_spec("flwr") is None:
    raise InputError("real sites talk through Flower, which is not installed: pip install 'fedkeel[flower]'")

# Flower reads these when it is imported.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"
os.environ.setdefault("FLWR_LOG_LEVEL", "WARNING")
