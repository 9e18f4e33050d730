"""The tables of settings and alerts in docs/, made from settings.py and the rule files."""

import re

from tests.support.rules import ALERT_RULES
from train_exporter.settings import DECLARED

# In a page, a generated table stands between these two comments, and the first one names it.
MARKED_TABLE = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end of generated table -->)", re.DOTALL)


def settings():
    yield "Setting", "Default", "Meaning"
    for name, declared in DECLARED.items():
        yield f"`{name}`", declared["default"], declared["meaning"]


def alerts():
    yield "Alert and runbook", "Severity", "`for`", "Meaning"
    for name, rule in sorted(ALERT_RULES.items(), key=lambda item: (item[1]["labels"]["severity"], item[0])):
        link = f"[{name}](runbooks/{name}.md)"
        yield link, rule["labels"]["severity"], rule.get("for", ""), rule["annotations"]["summary"]


def thresholds():
    """A threshold is a number in a rule's expression that is followed by a comment with its name."""
    yield "Name", "Default", "Alert"
    for alert, rule in sorted(ALERT_RULES.items()):
        for value, name in dict.fromkeys(re.findall(r"([\d.]+) # (\w+)$", rule["expr"], re.MULTILINE)):
            yield f"`{name}`", value, f"`{alert}`"


TABLES = {"settings": settings, "alerts": alerts, "thresholds": thresholds}


def with_fresh_tables(page):
    """The text of `page`, with each marked table made anew and the prose left as it is."""

    def fresh(match):
        opening, name, closing = match.groups()
        header, *rows = TABLES[name]()
        lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
        lines.insert(1, "|---" * len(header) + "|")
        return opening + "\n" + "\n".join(lines) + "\n\n" + closing

    text, tables = MARKED_TABLE.subn(fresh, page.read_text())
    assert tables, f"{page} has lost the comments that mark its generated tables"
    return text
