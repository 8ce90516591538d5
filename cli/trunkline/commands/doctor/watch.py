"""`trunkline doctor URL`: scrapes a server's metrics for a while, and reports on them."""

import contextlib
from collections.abc import Callable

from trunkline.commands.doctor import report
from trunkline.commands.doctor.external import diagnosis as external_diagnosis
from trunkline.commands.doctor.external import report as external_report
from trunkline.commands.doctor.external.source import Options, Recording, Source
from trunkline.commands.doctor.polling import poll
from trunkline_loadtest.client.addresses import http_address
from trunkline_loadtest.client.http import HttpServer
from trunkline_loadtest.client.scrape import Scrape, scrape
from trunkline_loadtest.errors import BenchError
from trunkline_protos.transport.channels import Credentials


class Watch:
    """Keeps what it has read, so that an interrupted watch can still report."""

    def __init__(self, address: str, credentials: Credentials, options: Options) -> None:
        self._address, self._credentials, self._options = address, credentials, options
        self._scrapes: list[Scrape] = []
        self._recording: Recording | None = None

    async def run(self, seconds: float, progress: Callable[[str], None]) -> None:
        url = await http_address(self._address, self._credentials)
        async with (
            contextlib.aclosing(HttpServer(url, self._credentials)) as server,
            contextlib.aclosing(Source(server, self._credentials, self._options)) as source,
        ):
            if (kind := await source.identify()) != "Trunkline":
                self._recording = await source.start(kind)
                await poll(source.scrape, seconds, self._recording.scrapes, progress)
                return
            if self._options != Options():
                raise BenchError(
                    "--metrics-url and --dcgm-url are for other servers; a router has these metrics itself"
                )
            self._scrapes.append(await scrape(server))
            if not self._scrapes[0].workers:
                raise BenchError(f"{server.url} has no workers; check the logs of the workers and the router")
            await poll(lambda: scrape(server), seconds, self._scrapes, progress)

    def report(self, *, as_json: bool) -> str:
        """Empty until there are two scrapes to compare."""
        if self._recording and len(self._recording.scrapes) > 1:
            external = external_diagnosis.conclude(self._recording)
            return external_report.to_json(external) if as_json else external_report.to_text(external)
        if len(self._scrapes) > 1:
            diagnosis = report.conclude(self._scrapes)
            return report.to_json(diagnosis) if as_json else report.to_text(diagnosis)
        return ""
