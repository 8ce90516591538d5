"""Stand-ins for other inference servers, which give doctor one page of metrics at each scrape."""

import contextlib
import itertools
import json
import re
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestServer

from trunkline.commands.doctor import polling
from trunkline.commands.doctor.external import source
from trunkline.commands.doctor.watch import Watch
from trunkline_protos.transport.channels import Credentials


def line(metric, value, **labels):
    pairs = ",".join(f"{key}={json.dumps(text, ensure_ascii=False)}" for key, text in labels.items())
    return f"{metric}{{{pairs}}} {value}\n"


def read_recording(path):
    """Returns the times and the pages of a file in which a comment with its time starts each page."""
    _, *parts = re.split(r"(?m)^# at (.*)\n", path.read_text())
    return [float(each) for each in parts[::2]], parts[1::2]


class MetricServers:
    """Doctor's clock is a fake that moves only when it sleeps, and that moves every server on to its next page."""

    def __init__(self, monkeypatch):
        self.stack, self.authorizations = contextlib.AsyncExitStack(), {}
        self._index, self._times = 0, []
        clock = SimpleNamespace(monotonic=lambda: self._times[self._index])
        monkeypatch.setattr(polling, "time", clock)
        monkeypatch.setattr(source, "time", clock)
        monkeypatch.setattr(polling, "asyncio", SimpleNamespace(sleep=self._advance))

    async def _advance(self, seconds):
        self._index += 1

    async def serve(self, page=None, routes=(), missing=404):
        """`page` gives the text of a scrape from its number, or None for a failure. `routes` are JSON, by path."""

        async def handle(request):
            self.authorizations.setdefault(url, set()).add(request.headers.get("Authorization"))
            if request.path == "/metrics" and page:
                text = page(self._index)
                return web.Response(status=503) if text is None else web.Response(text=text)
            found = dict(routes).get(request.path)
            return web.Response(status=missing) if found is None else web.json_response(found)

        app = web.Application()
        app.router.add_get("/{path:.*}", handle)
        server = await self.stack.enter_async_context(TestServer(app, host="127.0.0.1"))
        url = f"http://127.0.0.1:{server.port}"
        return url

    async def watch(self, url, times=range(11), secret=None, **options):
        self._index, self._times = 0, list(times)
        watch = Watch(url, Credentials(secret), source.Options(**options))
        await watch.run(self._times[-1] - self._times[0], lambda _: None)
        return watch

    async def diagnose(self, url, **options):
        """Returns the JSON report, with the names of its findings as `names`, and the text report as `text`."""
        watch = await self.watch(url, **options)
        report = json.loads(watch.report(as_json=True))
        names = [finding["bottleneck"] for finding in report["findings"]]
        return SimpleNamespace(**report, names=names, text=watch.report(as_json=False))


def dcgm_page(**fields):
    """Each field has a value for each GPU."""
    rows = itertools.chain.from_iterable(
        (line(name, value, gpu=str(gpu), UUID=f"GPU-{gpu}", modelName="NVIDIA L4") for gpu, value in enumerate(values))
        for name, values in fields.items()
    )
    text = "".join(rows)
    return lambda _: text
