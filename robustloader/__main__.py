import sys

from ._tools.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
