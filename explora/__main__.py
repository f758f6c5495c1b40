"""The entry point of `python -m explora`."""

import sys

from explora.cli import main

sys.exit(main())
