"""python -m torch_peer: the command line, for a caller that has torch anyway."""

import sys

from torch_peer._cli import main

if __name__ == "__main__":
    sys.exit(main())
