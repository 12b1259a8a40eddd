"""Prints the EVM and Solana asset tables of the installed Python SDK as one JSON object."""

import importlib
import importlib.util
import json
import sys


def load_default_assets(package: str) -> dict[str, list[dict[str, object]]]:
    """Returns the table of `package` without running its `__init__`, which needs the chain's own libraries."""
    spec = importlib.util.find_spec(package)
    assert spec is not None, f"{package} is not installed"
    sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
    return importlib.import_module(f"{package}.default_assets").DEFAULT_ASSETS


print(json.dumps(load_default_assets("x402.mechanisms.evm") | load_default_assets("x402.mechanisms.svm")))
