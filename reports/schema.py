"""The JSON Schema of `results.json`. `python -m reports.schema` writes it afresh from the structs."""

from pathlib import Path
from typing import Any

import msgspec

from reports.record import FORMAT, Run

PATH = Path(__file__).with_name("results.schema.json")


def generate() -> dict[str, Any]:
    schema = msgspec.json.schema(Run)
    for struct in schema["$defs"].values():
        for field in struct["properties"].values():  # Releases of msgspec differ in where they put null.
            field.get("anyOf", []).sort(key=lambda choice: choice == {"type": "null"})
    run = schema["$defs"]["Run"]
    # The struct has a default so that writers need not repeat it; a file must state it.
    run["properties"]["format"] = {"const": FORMAT}
    run["required"] = ["format", *run["required"]]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "accel-conformance run", **schema}


if __name__ == "__main__":
    PATH.write_bytes(msgspec.json.format(msgspec.json.encode(generate())) + b"\n")
