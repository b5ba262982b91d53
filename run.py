"""The same as `ane-llama run`."""

import sys

from ane_llama.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
