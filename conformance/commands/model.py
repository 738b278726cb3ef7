"""`conformance model`."""

import argparse
import json

from conformance.harness.options import whole_number
from conformance.models import plan, source
from conformance.models.presets import PRESETS
from reports.outcome import Exit
from reports.text import line


def configure(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "\n  ".join(["presets:", *PRESETS])
    parser.add_argument("model", metavar="M", help="a preset, folder, config.json or Hugging Face id")
    parser.add_argument("--tp", type=whole_number(1), default=1, metavar="N", help="tensor-parallel size (default: 1)")
    parser.add_argument("--expert-parallel", action="store_true", help="give each rank whole experts")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> Exit:
    model = source.load(args.model, args.tp, args.expert_parallel)
    notes = [*(f"not tested: {gap}" for gap in model.gaps), *model.remarks]
    ops = plan.ops(model)
    rank_bytes = model.rank_bytes + model.encoder_bytes // model.tp
    if args.json:
        found = {
            "model": model.name,
            "family": model.family,
            "tp": model.tp,
            "dtypes": model.dtypes,
            "parameters": model.parameters,
            "weight_bytes": model.weight_bytes,
            "rank_bytes": rank_bytes,
            "ops": ops,
            "untested": model.untested,
            "notes": notes,
        }
        print(json.dumps(found, indent=2))
        return Exit.OK
    lines = [
        f"{model.name}: {model.family}, {model.layers} layers, {' with '.join(model.dtypes)}",
        f"size: {model.parameters / 1e9:.1f} billion parameters, {model.weight_bytes / 2**30:.1f} GiB",
        f"each rank at tp {model.tp}: {rank_bytes / 2**30:.1f} GiB",
        f"ops: {', '.join(ops)}",
        *(f"untested: {need}" for need in model.untested),
        *(f"note: {note}" for note in notes),
    ]
    print("\n".join(line(text, 600) for text in lines))
    return Exit.OK
