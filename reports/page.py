"""Self-contained HTML pages. Their content security policy allows their own style and script, and no request."""

from base64 import b64encode
from hashlib import sha256
from pathlib import Path

import msgspec
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from reports import explain, tables
from reports.matrix import Matrix
from reports.text import plain, plural

TEMPLATES = Path(__file__).with_name("templates")


def render(template: str, script: str = "", **values: object) -> str:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    style = (TEMPLATES / "page.css").read_text("utf-8")
    code = (TEMPLATES / script).read_text("utf-8") if script else ""
    style_hash, code_hash = (b64encode(sha256(text.encode()).digest()).decode() for text in (style, code))
    policy = f"default-src 'none'; img-src data:; style-src 'sha256-{style_hash}'; script-src 'sha256-{code_hash}'"
    return environment.get_template(template).render(values, style=style, code=code, policy=policy)


def as_html(matrix: Matrix) -> str:
    # No `<` reaches the page, so no text can close the element that holds the data.
    data = msgspec.json.encode(matrix).decode().replace("<", "\\u003c")
    helpers = {"caveats": tables.caveats, "marks": tables.MARKS, "tally": explain.tally, "plural": plural}
    return render("matrix.html", "matrix.js", matrix=matrix, data=data, order=explain.ORDER, **helpers)
