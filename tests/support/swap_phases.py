"""Parses the phases of a swap from `hotseat why`."""

import re

from tests.support.gateway import wait_until


def read_swap_phases(gateway, model):
    """Return the summary line, and the seconds of each phase."""
    text = wait_until(lambda: re.search(r"(its latest .*)\n(.*)", gateway.get(f"/hotseat/why?model={model}").text))
    return text[1], {phase: float(seconds) for phase, seconds in re.findall(r" (\w[a-z ]*) ([\d.]+) s", text[2])}
