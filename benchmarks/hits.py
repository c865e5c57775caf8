"""Hits a second: detproxy beside nginx's proxy_cache and a bare aiohttp server."""

import json
from statistics import geometric_mean, median

import click
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import servers
from benchmarks.load import HEADERS, PATH, chat_bodies, requests_a_second
from benchmarks.machine import Void
from benchmarks.origin import ANSWER
from benchmarks.report import Report

PROMPT_KB = (1, 16, 64)  # not KiB: nginx's cache files hold the key's end as a 16-bit offset
PROMPTS = 100


@click.command(help=__doc__)
@click.option("--seconds", type=click.IntRange(1), default=2, help="Of load, each time.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="The median is reported.")
def main(seconds: int, rounds: int) -> None:
    report, ratios = Report(), []
    columns = ("Prompt", "detproxy", "nginx", "aiohttp", "÷ nginx", "÷ aiohttp", "Spread")
    table = Table(*columns, box=box.MARKDOWN)
    with (
        servers.origin() as engine,
        servers.detproxy(engine) as proxy,
        servers.nginx(engine) as nginx,
        servers.origin() as bare,
    ):
        for kb in PROMPT_KB:
            bodies = chat_bodies(PROMPTS, kb * 1000)
            fill("detproxy", proxy, engine, bodies)
            fill("nginx", nginx, engine, bodies)
            calls = servers.calls_to(engine)
            # Servers take turns within a round, so that drift in the machine falls on all alike.
            rates = [
                [requests_a_second(url, bodies, seconds) for url in (proxy, nginx, bare)]
                for _ in range(rounds)
            ]
            if extra := servers.calls_to(engine) - calls:
                raise Void(f"{extra} requests reached the engine during hits")
            table.add_row(f"{kb} KB", *figures(rates))
            ours, *others = map(median, zip(*rates, strict=True))
            ratios.append([ours / other for other in others])
    Console().print(table)
    report.at_least("Against nginx, geometric mean", geometric_mean(r[0] for r in ratios), 1.1)
    report.at_least("Against bare aiohttp at 1 KB", ratios[0][1], 0.8)
    report.print()


def fill(name: str, cache: str, engine: str, bodies: list[bytes]) -> None:
    """Each prompt must miss once and then hit, which shows that the key holds the whole body."""
    before = servers.calls_to(engine)
    for body in bodies * 2:
        if json.loads(servers.fetch(cache + PATH, body, HEADERS)) != json.loads(ANSWER):
            raise Void(f"{name} changed the answer")
    if (calls := servers.calls_to(engine) - before) != len(bodies):
        raise Void(f"{name} made {calls} engine calls for {len(bodies)} prompts")


def figures(rounds: list[list[float]]) -> list[str]:
    by_server = list(zip(*rounds, strict=True))
    ours, *others = medians = [median(rates) for rates in by_server]
    spread = max((max(rates) - min(rates)) / median(rates) for rates in by_server)
    return [
        *(f"{rate:,.0f}" for rate in medians),
        *(f"{ours / other:.2f}" for other in others),
        f"{spread:.0%}",
    ]


if __name__ == "__main__":
    main()
