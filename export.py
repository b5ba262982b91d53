"""The same as `ane-llama export`."""

import sys

from ane_llama.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
