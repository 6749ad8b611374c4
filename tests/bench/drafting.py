#!/usr/bin/env python3
"""Time replies with drafts and with --draft off in alternating runs, and print the ratios.

    drafting.py granite.slab                    # in RAM
    drafting.py granite.slab -- --ram 500M      # streamed

It needs a trained model that follows instructions. Flags after `--` go to both. Each run is a new process with no
learned heat, and the two take turns at going first. Their tokens must be the same.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

Result = dict[str, Any]

LEDGER = '''"""Keep the accounts of a small club."""

import csv
from dataclasses import dataclass
from datetime import date

LATE_FEE = 5


@dataclass
class Payment:
    member: str
    day: date
    amount: float


def read_payments(path):
    with open(path, newline="") as file:
        return [Payment(row[0], date.fromisoformat(row[1]), float(row[2])) for row in csv.reader(file)]


def balance(payments, member, dues):
    paid = sum(payment.amount for payment in payments if payment.member == member)
    return paid - dues


def overdue(payments, members, dues):
    debts = {}
    for member in members:
        owed = -balance(payments, member, dues)
        if owed > 0:
            debts[member] = owed + LATE_FEE
    return debts


def report(debts):
    for member, owed in sorted(debts.items()):
        print(f"{member:20} {owed:8.2f}")
'''

NOTICE = """The allotment society meets on Tuesday in the hall behind the library. Doors open at seven, and the
meeting starts half an hour later. Please bring your plot number, because the water bills have been worked out again.

The committee proposes three changes. Sheds may be up to two metres high, bonfires are allowed only in November, and
the waiting list will be kept by the treasurer. Anyone who objects should write to the secretary before Tuesday.

After the vote there will be a seed swap. Label each packet with the variety and the year, and leave what is left over
in the box by the gate for those who could not come."""

PROMPTS = {
    "rewrite code": f"Change the late fee from 5 to 12 in this file. Give the whole file.\n\n```\n{LEDGER}```",
    "rewrite text": f"Replace Tuesday with Friday in this notice. Give the whole notice.\n\n{NOTICE}",
    "prose story": "Tell a story about a lighthouse keeper who receives a parcel meant for someone else.",
    "prose essay": "Write an essay on why cities grew up along rivers.",
}
# A reply that only copies would be too easy.
CHANGES = {"rewrite code": "LATE_FEE = 12", "rewrite text": "Friday"}


def generate(args: argparse.Namespace, prompt: str, draft: str) -> Result:
    command = [args.sluice, "run", str(args.slab), "-p", prompt, "-n", str(args.tokens), "--draft", draft]
    command += ["--prompt-cache", "0"]
    command += ["--temp", str(args.temp), "--seed", "1", "--json", "--no-heat", "--gpu", "off", *args.flags]
    done = subprocess.run(command, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise SystemExit(done.stderr)
    result: Result = json.loads(done.stdout)
    return result


def time_pair(args: argparse.Namespace, prompt: str, drafts_first: bool) -> tuple[Result, Result]:
    order = [args.draft, "off"] if drafts_first else ["off", args.draft]
    results = {draft: generate(args, prompt, draft) for draft in order}
    if results[args.draft]["ids"] != results["off"]["ids"]:
        raise SystemExit("the drafts changed the reply")
    return results[args.draft], results["off"]


def summary(results: tuple[Result, ...]) -> str:
    rate, passes, drafted, accepted, read = (
        statistics.median(result[key] for result in results)
        for key in ("decode_tps", "passes", "drafted", "accepted", "bytes_read")
    )
    drafts = f", {accepted:.0f} of {drafted:.0f} drafts accepted" if drafted else ""
    return f"{rate:.1f} tokens/s, {passes:.0f} passes{drafts}, {read / 2**30:.1f} GiB read"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("slab", type=Path)
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--sluice", default=str(Path(__file__).resolve().parents[2] / "build" / "sluice"))
    parser.add_argument("--draft", choices=["auto", "lookup", "mtp"], default="auto")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=320, help="the most in a reply")
    parser.add_argument("--temp", type=float, default=0)
    parser.add_argument("--case", choices=PROMPTS, action="append", help="all unless given")
    parser.add_argument("--show", action="store_true", help="print each reply")
    args = parser.parse_intermixed_args()
    for name in args.case or PROMPTS:
        pairs = [time_pair(args, PROMPTS[name], turn % 2 == 0) for turn in range(args.rounds)]
        if CHANGES.get(name, "") not in pairs[0][0]["text"]:
            print(f"{name}: the model did not make the change, so the next line does not count")
        ratios = [drafted["decode_tps"] / plain["decode_tps"] for drafted, plain in pairs]
        drafted, plain = (summary(results) for results in zip(*pairs, strict=True))
        ratio = f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name}: {ratio} times --draft off; with drafts {drafted}; without {plain}", flush=True)
        if args.show:
            print(pairs[0][0]["text"], flush=True)


if __name__ == "__main__":
    main()
