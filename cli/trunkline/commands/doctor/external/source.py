"""Finds out which server a URL belongs to and where its metrics are, and scrapes them."""

import contextlib
import json
import re
import time
from dataclasses import dataclass, field, replace
from urllib.parse import quote, urlsplit

from trunkline.commands.doctor.external import gpus, sglang, triton, vllm
from trunkline.commands.doctor.external.history import History, Parser, Samples, setting
from trunkline_loadtest.client.http import HttpServer, NoSuchPageError
from trunkline_loadtest.errors import BenchError
from trunkline_protos.transport.channels import Credentials
from trunkline_protos.wire import join_address

MAX_CONFIGS = 64
_TRITON_HTTP_PORT, _TRITON_METRICS_PORT = 8000, 8002
# Triton comes before vLLM, which can be one of its backends.
_PREFIXES = {
    "Trunkline": "trunkline_",
    "Triton": "nv_(?:inference|gpu|cpu)_",
    "vLLM": "vllm[:_]",
    "SGLang": "sglang[:_]",
}
_METRICS = {
    "Triton": f"{triton.METRICS}|{gpus.METRICS}|vllm:generation_tokens_total",
    "vLLM": vllm.METRICS,
    "SGLang": sglang.METRICS,
}
_METRICS_OFF = {
    "vllm": "is vLLM, but has no engine metrics; start it without --disable-log-stats",
    "sglang": "is SGLang, but has no metrics; start it with --enable-metrics, and send it one request",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    metrics_url: str | None = None
    dcgm_url: str | None = None
    dcgm_gpus: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Scrape:
    """A page that could not be read is None, and `error` says why."""

    at: float
    server: Samples | None
    dcgm: Samples | None
    error: str = ""


@dataclass(kw_only=True)
class Recording:
    kind: str
    options: Options
    scrapes: list[Scrape] = field(default_factory=list)
    info: object = None  # SGLang's /server_info. It can hold the API key, so it is never printed.
    configs: dict[tuple[str, ...], object] = field(default_factory=dict)  # Those of Triton's models.


class Source:
    """The API key goes only to the server's own URL, and never to another port or to the exporter."""

    def __init__(self, server: HttpServer, credentials: Credentials, options: Options) -> None:
        self._server, self._options = server, options
        self._other_ports = HttpServer(server.url, replace(credentials, secret=None))
        self._url = _page(options.metrics_url) if options.metrics_url else f"{server.root}/metrics"
        self._parser, self._gpu_parser = Parser(""), Parser(gpus.METRICS)

    async def aclose(self) -> None:
        await self._other_ports.aclose()

    async def identify(self) -> str:
        """Returns the server's name, or says why it has no metrics to read."""
        text = ""
        with contextlib.suppress(NoSuchPageError):
            text = await self._get(self._url)
        if kind := _kind_of(text):
            return kind
        if re.search(r"(?m)^(DCGM_FI|dcgm)_", text):
            raise BenchError(f"{self._url} is a DCGM exporter; give it as --dcgm-url, after the server's URL")
        if self._options.metrics_url:
            raise BenchError(f"--metrics-url: {self._url} has no metrics of vLLM, SGLang or Triton")
        if setting(await self._get_json("/v2"), "name") == "triton":
            return await self._find_triton_metrics()
        reason = _METRICS_OFF.get(str(setting(await self._get_json("/v1/models"), "data", 0, "owned_by")))
        reason = (
            reason or "has no metrics of Trunkline, vLLM, SGLang or Triton; if they are elsewhere, set --metrics-url"
        )
        raise BenchError(f"{self._server.url} {reason}")

    async def _find_triton_metrics(self) -> str:
        # With any other HTTP port, the default metrics port may well belong to another Triton.
        if urlsplit(self._server.url).port == _TRITON_HTTP_PORT:
            self._url = _page(join_address(self._server.host, _TRITON_METRICS_PORT))
            with contextlib.suppress(BenchError):
                if _kind_of(await self._get(self._url)) == "Triton":
                    return "Triton"
        raise BenchError(
            f"{self._server.url} is Triton, which serves metrics on its --metrics-port ({_TRITON_METRICS_PORT} by "
            "default) unless --allow-metrics is false; give that port's URL as --metrics-url"
        )

    async def start(self, kind: str) -> Recording:
        """Reads the server's settings, and takes the first scrape."""
        self._parser, recording = Parser(_METRICS[kind]), Recording(kind=kind, options=self._options)
        if (first := await self.scrape()).error:
            raise BenchError(first.error)
        if first.dcgm is not None and not gpus.read_gpus(History.of([(0, first.dcgm)]), self._options.dcgm_gpus):
            raise BenchError(f"--dcgm-url: {self._options.dcgm_url} has no metrics of a DCGM exporter")
        for path in sglang.SETTINGS_PATHS * (kind == "SGLang"):
            recording.info = recording.info or await self._get_json(path)
        recording.scrapes.append(first)
        if kind == "Triton":
            models = triton.split_models(History.of([(0, first.server or {})]))
            for key in sorted(models, key=lambda key: -models[key].gauge(triton.SUCCESSES)[0])[:MAX_CONFIGS]:
                name, version = (quote(part, safe="") for part in key[1:])
                recording.configs[key] = await self._get_json(f"/v2/models/{name}/versions/{version}/config")
        return recording

    async def scrape(self) -> Scrape:
        """A server that is overloaded or restarting misses some scrapes, which must not end the watch."""
        server, dcgm, errors = None, None, []
        try:
            server = self._parser.parse(await self._get(self._url))
        except BenchError as error:
            errors.append(str(error))
        at = time.monotonic()
        try:
            if self._options.dcgm_url:
                dcgm = self._gpu_parser.parse(await self._get(_page(self._options.dcgm_url)))
        except BenchError as error:
            errors.append(f"--dcgm-url: {error}")
        return Scrape(at, server, dcgm, "; ".join(errors))

    async def _get(self, url: str) -> str:
        return await (self._server if url.startswith(f"{self._server.root}/") else self._other_ports).get(url)

    async def _get_json(self, path: str) -> object:
        try:
            return json.loads(await self._server.get(self._server.root + path))
        except (BenchError, ValueError, RecursionError):
            return None


def _page(address: str) -> str:
    """Accepts HOST:PORT, a server's URL, or the URL of the page itself."""
    url = address.rstrip("/") if "://" in address else f"http://{address.rstrip('/')}"
    return url if url.count("/") > 2 else f"{url}/metrics"


def _kind_of(text: str) -> str | None:
    return next((kind for kind, prefix in _PREFIXES.items() if re.search(f"(?m)^{prefix}", text)), None)
