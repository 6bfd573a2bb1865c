"""`python -m spinkernels`."""

import sys

from .cli import main

sys.exit(main())
