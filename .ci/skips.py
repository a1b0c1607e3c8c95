"""Fail if a test was skipped and none of the JUnit reports given as arguments ran it."""

import sys
from xml.etree import ElementTree

ran, skipped = set(), {}
for report in sys.argv[1:]:
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname')}.{case.get('name')}".lstrip(".")
        if (skip := case.find("skipped")) is None:
            ran.add(name)
        else:
            skipped[name] = skip.text or skip.get("message")

# A module or folder that is skipped whole is reported under its own name, not its tests' names.
never_ran = [
    f"no Python ran {name}: {reason}"
    for name, reason in skipped.items()
    if name not in ran and not any(test.startswith(f"{name}.") for test in ran)
]
sys.exit("\n".join(never_ran) or None)
