"""The `kvatlas` command."""

import signal
import sys

from . import _native


def main() -> None:
    # Python's own handler would keep Ctrl-C from ending a command that does not catch it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["kvatlas", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
