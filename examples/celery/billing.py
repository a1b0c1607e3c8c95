"""Stands in for a payment provider and a mail server, and notes what happens in ledger.txt."""

from pathlib import Path

LEDGER = Path("ledger.txt")
FLAKY, DECLINED = 2, 3  # The first charge of one order is cut off, and another's card is bad.


def note(line: str) -> None:
    with LEDGER.open("a") as file:
        file.write(f"{line}\n")


def charge(order: int) -> str:
    note(tried := f"tried to charge {order}")
    if order == FLAKY and LEDGER.read_text().splitlines().count(tried) == 1:
        raise ConnectionError("the provider hung up")
    if order == DECLINED:
        raise ValueError("the card was declined")
    return f"payment-{order}"
