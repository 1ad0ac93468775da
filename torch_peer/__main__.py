import sys

from torch_peer._cli import main

if __name__ == "__main__":
    sys.exit(main())
