"""The prose of a section of the results, without what differs from one run to the next."""

import re

from tests.manual.pages import text_of


def wording(page, heading):
    section = page.partition(f"\n{heading}\n")[2].partition("\n## ")[0]
    paragraphs = [" ".join(each.split()) for each in section.strip().split("\n\n") if each[:1] != "|"]
    assert any(paragraphs)
    return [re.sub(r"`[^`]+`( and `[^`]+`)*|\d\S*", "_", each) for each in paragraphs]


def published_wording(heading):
    return wording(text_of("docs/results.md"), heading)
