"""Reads the committed dashboards, and asks Prometheus what Grafana would ask for them."""

import json
import re
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "grafana/dashboards"
DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
PANELS = {
    f"{name}/{panel['title']}": panel
    for name, dashboard in DASHBOARDS.items()
    for panel in dashboard["panels"]
    if panel["type"] != "row"
}
NOT_COMPACT = "Not in compact mode."
VARIABLE = re.compile(r"\$\{(\w+)(?:\.[\w.]+)?(?::(\w+))?\}|\$([a-z_]\w*)")
DEFAULTS = {"namespace": ".*", "train_job": "llama-ft", "rank": "1", "ranks_shown": "16"}
DEFAULTS |= {"__range": "1h", "__rate_interval": "1m"}


def filled(expression, variables=None):
    def fill(found):
        value = (DEFAULTS | (variables or {}))[found[1] or found[3]]
        return {None: value, "doublequote": '"' + value.replace('"', '\\"') + '"'}[found[2]]

    return VARIABLE.sub(fill, expression)


def state_names(panel):
    """By number, for a panel or a column that shows states."""
    overridden = [each for override in panel["fieldConfig"]["overrides"] for each in override["properties"]]
    mappings = panel["fieldConfig"]["defaults"].get("mappings")
    [mapping] = mappings or next(each["value"] for each in overridden if each["id"] == "mappings")
    return {float(number): result["text"] for number, result in mapping["options"].items()}


class Viewer:
    """The dashboards over a range of time. A series is its labels and its values."""

    def __init__(self, prometheus, start, end, step, variables):
        self.prometheus, self.range = prometheus, {"start": start, "end": end, "step": step}
        self.variables = {"__range": f"{round(end - start)}s", "__rate_interval": f"{4000 * step:.0f}ms"} | variables

    def series(self, title, index=0):
        target = PANELS[title]["targets"][index]
        query = filled(target["expr"], self.variables)
        if target["instant"]:
            rows = self.prometheus.api("query", query=query, time=self.range["end"])["result"]
        else:
            rows = self.prometheus.api("query_range", query=query, **self.range)["result"]
        return [(row["metric"], [float(value) for _, value in row.get("values") or [row["value"]]]) for row in rows]

    def latest(self, title, label):
        return {labels[label]: values[-1] for labels, values in self.series(title)}

    def states(self, title, label):
        return {key: state_names(PANELS[title])[number] for key, number in self.latest(title, label).items()}

    def everything(self):
        return {
            (title, index): self.series(title, index)
            for title, panel in PANELS.items()
            for index in range(len(panel["targets"]))
        }

    def choices(self, name):
        [variable] = [each for each in DASHBOARDS["rank"]["templating"]["list"] if each["name"] == name]
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        return self.prometheus.api(f"label/{label}/values", **{"match[]": filled(selector, self.variables)})
