"""The command line. It imports JAX only once it has a model to solve."""

import os
import sys
import time
from collections.abc import Sequence

from jaxpot.cli.arguments import parse
from jaxpot.cli.messages import tell


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and give its exit status: 1 for no convergence, 2 for bad input."""
    started = time.monotonic()
    options = parse(arguments)
    try:
        from jaxpot.cli.running import run

        return run(options, started)
    except BrokenPipeError:
        # The reader has seen enough. Python must not flush into the closed pipe as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        tell("interrupted")
        return 130
    except OSError as error:
        tell(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        tell(f"{options.file}: out of memory; lower --memory or --budget")
    except (ValueError, ImportError) as error:
        tell(str(error))
    return 2
