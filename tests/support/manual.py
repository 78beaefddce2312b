"""The blocks of code in a page of the manual."""

import re
import textwrap
from typing import NamedTuple

FENCE = r"^ *```(\w*)\n(.*?)^ *```$"


class Block(NamedTuple):
    language: str
    code: str
    line: int
    output: str | None


def blocks_of(page):
    text = page.read_text()
    for match in re.finditer(FENCE, text, re.DOTALL | re.MULTILINE):
        output = re.match(r"\s*```text\n(.*?)```", text[match.end() :], re.DOTALL)
        line = text.count("\n", 0, match.start(2))
        yield Block(match[1], textwrap.dedent(match[2]), line, output and output[1])


def run_python(block, page, module):
    exec(compile("\n" * block.line + block.code, str(page), "exec"), vars(module))
