"""`detproxy pins`."""

import json
from collections import Counter, defaultdict
from dataclasses import replace

import click

from detproxy.answers.summary import in_full, summary, timestamp
from detproxy.cli.pin_filters import opened, over_pins, shown
from detproxy.cli.terminal import print_json, print_table, printable, warn
from detproxy.config.values import store_url
from detproxy.stores import upkeep
from detproxy.stores.selection import Selection, Walk

_ROW = "{key:12.12}  {created:20}  {model:28.28}  {replica:28}  {build:14}  {tokens:>6}"
_GROUPS = ("model", "identity", "replica", "build")
_MOST_GROUPS = 1000


@click.group()
def pins() -> None:
    """See, copy and remove pins. Proxies can go on serving meanwhile."""


@pins.command("list")
@over_pins
@click.option("--limit", type=click.IntRange(1), help="Stop after this many.")
async def list_(walk: Walk, as_json: bool, limit: int | None) -> None:
    """List pins, in no particular order."""
    names = ("key", "created", "model", "replica", "build", "tokens")
    click.echo("[" if as_json else _ROW.format_map({n: n.upper() for n in names}), nl=not as_json)
    count = 0
    async for pin in walk.pins():
        row = summary(pin)
        if as_json:
            click.echo(f"{',' if count else ''}\n{json.dumps(row)}", nl=False)
        else:
            click.echo(printable(_ROW.format_map(row | {"model": pin.model or pin.parts.identity})))
        if (count := count + 1) == limit:
            break
    if as_json:
        click.echo("\n]")


@pins.command()
@over_pins
async def show(walk: Walk, as_json: bool) -> None:
    """Show one pin, with its provenance and its answer."""
    found = []
    async for pin in walk.pins():
        found.append(pin)
        if len(found) > 1:
            raise click.ClickException("several pins match: give a key, or more of it")
    if not found:
        raise click.ClickException(f"no such pin in {walk.store.name}")
    facts = in_full(found[0])
    if as_json:
        return print_json(facts)
    for name, value in summary(found[0]).items():
        click.echo(printable(f"{name:9} {value}"))
    for answer in facts["answers"] or [facts["body"]]:
        click.echo("\n" + printable(answer, keep="\n\t"))
    return None


@pins.command()
@over_pins
async def stats(walk: Walk, as_json: bool) -> None:
    """Count pins by model, identity, replica and engine build."""
    totals = Counter(pins=0, bytes=0, tokens=0)
    groups: defaultdict[str, Counter[str]] = defaultdict(Counter)
    times: list[float] = []
    with shown(walk, "Counting") as walk:
        async for pin in walk.pins():
            row = summary(pin)
            totals.update(pins=1, bytes=row["bytes"], tokens=row["tokens"])
            times = [pick([*times, pin.provenance.created]) for pick in (min, max)]
            for name in _GROUPS:
                room = row[name] in groups[name] or len(groups[name]) < _MOST_GROUPS
                groups[name][row[name] if room else "(others)"] += 1
    oldest, newest = map(timestamp, times) if times else (None, None)
    if as_json:
        by = {f"by_{name}": groups[name] for name in _GROUPS}
        return print_json({**totals, "oldest": oldest, "newest": newest, **by})
    click.echo("{pins:,} pins, with {bytes:,} bytes and {tokens:,} tokens".format_map(totals))
    if times:
        click.echo(f"from {oldest} to {newest}")
        rows = [(n, v or "(none)", f"{c:,}") for n in _GROUPS for v, c in groups[n].most_common()]
        print_table(("By", "Value", "Pins"), rows)
    return None


@pins.command()
@over_pins
@click.option("--all", "everything", is_flag=True, help="Every pin.")
@click.option("--dry-run", is_flag=True, help="Count the pins, and remove none.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
async def purge(walk: Walk, as_json: bool, everything: bool, dry_run: bool, yes: bool) -> None:
    """Remove pins. Every instance stops serving them within a second."""
    if everything != (walk.selection == Selection()):
        raise click.UsageError("give keys or filters, or else --all")
    if dry_run or not yes:
        with shown(walk, "Counting") as counting:
            count = sum([len(keys) async for keys in upkeep.doomed(counting)])
        if dry_run or not count:
            result = {"matched": count, "purged": 0}
            return print_json(result) if as_json else click.echo(f"would purge {count:,} pins")
        click.confirm(f"Purge {count:,} pins from {walk.store.name}?", abort=True, err=True)
        walk = replace(walk, on_unreadable=lambda *_: None)  # they have been reported
    with shown(walk, "Purging") as walk:
        count = await upkeep.purge(walk)
    result = {"matched": count, "purged": count}
    return print_json(result) if as_json else click.echo(f"purged {count:,} pins")


@pins.command()
@over_pins
@click.option("--to", required=True, metavar="URL", help="The store to copy into.")
async def copy(walk: Walk, as_json: bool, to: str) -> None:
    """Copy pins to another store: a backup, a restore or a move. No pin there is replaced."""
    try:
        url = store_url(to)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--to") from None
    skipped = 0

    def skip(key: str, why: str) -> None:
        nonlocal skipped
        skipped += 1
        walk.on_unreadable(key, why)

    async with opened(url, None, create=True) as target:
        with shown(replace(walk, on_unreadable=skip), "Copying") as copying:
            counts = await upkeep.copy(
                copying, target, lambda key: warn(f"conflict {key}: the target keeps its own pin")
            )
    counts["skipped"] = skipped
    words = (
        "copied {copied:,}, already there {present:,}, conflicts {conflicts:,}, skipped {skipped:,}"
    )
    return print_json(counts) if as_json else click.echo(words.format_map(counts))
