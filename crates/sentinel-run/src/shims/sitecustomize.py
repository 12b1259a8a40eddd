"""Sends httpx and httpx2 transports and aiohttp sessions through HTTPS_PROXY.

httpx reads the variables only when it builds its own transport, and the official x402 client passes it one. aiohttp
reads them only with trust_env. Python loads this file because its directory is on PYTHONPATH, so it also loads the
sitecustomize module that it shadows.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _is_proxy_exempt(host: str) -> bool:
    names = (name.strip().lstrip("*.").lower() for name in os.environ.get("NO_PROXY", "").split(","))
    return any(name and (host == name or host.endswith("." + name)) for name in names)


def _patch_transport(httpx: Any, transport: Any, handle_name: str) -> None:
    """Makes a transport without a proxy delegate to a proxied copy of itself for every host outside NO_PROXY."""
    init = transport.__init__
    handle = getattr(transport, handle_name)

    def __init__(self: Any, *args: Any, **options: Any) -> None:
        init(self, *args, **options)
        has_explicit_route = options.get("proxy") is not None or options.get("uds") is not None
        self._sentinel_arguments = None if has_explicit_route else (args, options)

    def handle_request(self: Any, request: Any) -> Any:
        arguments = getattr(self, "_sentinel_arguments", None)
        url = os.environ.get("HTTPS_PROXY")
        if arguments is None or not url or _is_proxy_exempt(request.url.host):
            return handle(self, request)
        if "_sentinel_proxied" not in vars(self):
            args, options = arguments
            proxy = httpx.Proxy(url)
            vars(self).setdefault("_sentinel_proxied", transport(*args, **{**options, "proxy": proxy}))
        return handle(self._sentinel_proxied, request)

    transport.__init__ = __init__
    setattr(transport, handle_name, handle_request)


def _patch_close_method(transport: Any, name: str, close_name: str) -> None:
    original = getattr(transport, name)

    def close(self: Any, *args: Any) -> None:
        if "_sentinel_proxied" in vars(self):
            getattr(vars(self).pop("_sentinel_proxied"), close_name)()
        original(self, *args)

    async def aclose(self: Any, *args: Any) -> None:
        if "_sentinel_proxied" in vars(self):
            await getattr(vars(self).pop("_sentinel_proxied"), close_name)()
        await original(self, *args)

    setattr(transport, name, aclose if close_name == "aclose" else close)


def _patch_httpx(httpx: Any) -> None:
    for transport, handle, close, exit_name in (
        (httpx.HTTPTransport, "handle_request", "close", "__exit__"),
        (httpx.AsyncHTTPTransport, "handle_async_request", "aclose", "__aexit__"),
    ):
        _patch_transport(httpx, transport, handle)
        _patch_close_method(transport, close, close)
        _patch_close_method(transport, exit_name, close)


def _patch_aiohttp(aiohttp: Any) -> None:
    """Passes the proxy explicitly, because trust_env would also send the credentials in ~/.netrc."""
    original = aiohttp.ClientSession._request

    async def _request(self: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        url = os.environ.get("HTTPS_PROXY")
        has_explicit_route = options.get("proxy") or getattr(self, "_default_proxy", None)
        host = self._build_url(str_or_url).host or ""
        is_local = isinstance(self.connector, aiohttp.UnixConnector) or _is_proxy_exempt(host)
        if url and not has_explicit_route and not is_local:
            options["proxy"] = url
        return await original(self, method, str_or_url, **options)

    aiohttp.ClientSession._request = _request


class _PatchingFinder:
    """An import hook that patches each library on import, so that a program that uses none has no overhead."""

    def __init__(self) -> None:
        self.patches: dict[str, Callable[[Any], None]] = {
            "httpx": _patch_httpx,
            "httpx2": _patch_httpx,
            "aiohttp": _patch_aiohttp,
        }

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self.patches else None
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ != name:
                return
            try:
                self.patches[name](module)
            except (AttributeError, TypeError) as error:
                sys.stderr.write(f"sentinel: this {name} may bypass the proxy ({error})\n")

        loader.exec_module = exec_module
        return spec


def _load_shadowed_sitecustomize() -> None:
    shim_directory = os.path.dirname(__file__)
    later_paths = sys.path[sys.path.index(shim_directory) + 1 :] if shim_directory in sys.path else []
    spec = PathFinder.find_spec("sitecustomize", [path for path in later_paths if path != shim_directory])
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


sys.meta_path.insert(0, _PatchingFinder())
_load_shadowed_sitecustomize()
