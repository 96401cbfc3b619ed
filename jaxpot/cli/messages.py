"""What the command says on stderr."""

import sys


def tell(message: str) -> None:
    """One line on stderr, whatever a file's name holds."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in message)
    print(f"jaxpot: {text}", file=sys.stderr)
