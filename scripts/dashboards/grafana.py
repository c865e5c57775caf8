"""Grafana's JSON for panels, rows and variables."""

import re

NONE_IS_GOOD = "green", 0.5, "red"

_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_COLOURS = {
    "green": ("hit", "same", "passed", "strict"),
    "light-green": ("collapsed",),
    "blue": ("miss", "shared"),
    "yellow": ("logprob_drift", "limit"),
    "orange": ("unpinned", "diverged"),
    "red": ("error", "shifted"),
    "purple": ("bypass", "failed"),
}


def stat(title, description, unit, expression, steps=("blue",), idle="No data"):
    """`steps` is a colour, then each threshold and the colour from there on."""
    panel = _panel("stat", title, description, unit, {"": expression}, instant=True)
    values, colours = (None, *steps[1::2]), steps[::2]
    panel["fieldConfig"]["defaults"] |= {
        "color": {"mode": "thresholds"},
        "noValue": idle,
        "thresholds": _thresholds(zip(values, colours, strict=True)),
    } | {"short": {"decimals": 0}, "percentunit": {"decimals": 1}}.get(unit, {})
    reduced = {"calcs": ["lastNotNull"], "fields": "", "values": False}
    options = {"reduceOptions": reduced, "colorMode": "value", "graphMode": "none"}
    return panel | {"options": options}


def graph(title, description, unit, queries, stacked=False, line=None, idle="No data"):
    """`queries` maps legends to expressions. `line` marks a value to stay under."""
    panel = _panel("timeseries", title, description, unit, queries, instant=False)
    custom = {
        "fillOpacity": 40 if stacked else 8,
        "lineWidth": 1 if stacked else 2,
        "showPoints": "auto",
        "stacking": {"mode": "normal" if stacked else "none", "group": "A"},
    }
    defaults = panel["fieldConfig"]["defaults"]
    defaults |= {"color": {"mode": "palette-classic"}, "min": 0, "noValue": idle, "custom": custom}
    if line:
        custom["thresholdsStyle"] = {"mode": "dashed"}
        defaults["thresholds"] = _thresholds([(None, "green"), (line, "red")])
    if re.search(r"^(\{\{(outcome|result|pool)\}\}|limit)$", "\n".join(queries), re.MULTILINE):
        panel["fieldConfig"]["overrides"] = [
            {
                "matcher": {"id": "byRegexp", "options": f"/^({'|'.join(names)})$/"},
                "properties": [{"id": "color", "value": {"mode": "fixed", "fixedColor": colour}}],
            }
            for colour, names in _COLOURS.items()
        ]
    legend = {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []}
    return panel | {"options": {"legend": legend, "tooltip": {"mode": "multi", "sort": "desc"}}}


def dashboard(uid, title, description, rows):
    """`rows` maps titles to lines of panels. The panels of a line share its width."""
    panels, y = [], 0
    for heading, lines in rows.items():
        place = {"x": 0, "y": y, "w": 24, "h": 1}
        row = {"type": "row", "title": heading, "collapsed": False, "panels": []}
        panels.append(row | {"gridPos": place})
        y += 1
        for line in lines:
            width, height = 24 // len(line), 4 if line[0]["type"] == "stat" else 8
            for n, panel in enumerate(line):
                panels.append(
                    panel | {"gridPos": {"x": n * width, "y": y, "w": width, "h": height}}
                )
            y += height
    link = {"type": "dashboards", "title": "detproxy", "tags": ["detproxy"], "icon": "dashboard"}
    link |= {"keepTime": True, "includeVars": True, "asDropdown": False, "targetBlank": False}
    return {
        "uid": uid,
        "title": title,
        "description": description,
        "tags": ["detproxy"],
        "schemaVersion": 39,
        "editable": True,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-1h", "to": "now"},
        "links": [link | {"tooltip": "", "url": ""}],
        "templating": {"list": _variables()},
        "panels": [{"id": n} | panel for n, panel in enumerate(panels, 1)],
    }


def _panel(kind, title, description, unit, queries, instant):
    targets = [
        {"refId": chr(ord("A") + n), "datasource": _SOURCE, "expr": expression}
        | {"legendFormat": legend, "instant": instant, "range": not instant}
        for n, (legend, expression) in enumerate(queries.items())
    ]
    return {
        "type": kind,
        "title": title,
        "description": description,
        "datasource": _SOURCE,
        "targets": targets,
        "fieldConfig": {"defaults": {"unit": unit}, "overrides": []},
    }


def _thresholds(steps):
    return {"mode": "absolute", "steps": [{"value": v, "color": colour} for v, colour in steps]}


def _variables():
    def values(label, selector):
        query = f"label_values({selector}, {label})"
        return {
            **{"type": "query", "name": label, "label": label.title(), "datasource": _SOURCE},
            **{"query": query, "refresh": 2, "sort": 1, "multi": True, "includeAll": True},
            **{"allValue": ".*", "current": {"selected": True, "text": "All", "value": "$__all"}},
        }

    windows = [{"selected": w == "15m", "text": w, "value": w} for w in ("5m", "15m", "1h", "1d")]
    return [
        {"type": "datasource", "name": "datasource", "label": "Prometheus", "query": "prometheus"},
        values("job", "detproxy_build_info"),
        values("instance", 'detproxy_build_info{job=~"$job"}'),
        values("backend", 'detproxy_identity_weak{job=~"$job", instance=~"$instance"}'),
        {
            "type": "custom",
            "name": "window",
            "label": "Window",
            "description": "How far back each point counts rare events, such as audits.",
            "query": ",".join(window["value"] for window in windows),
            "options": windows,
            "current": next(window for window in windows if window["selected"]),
        },
    ]
