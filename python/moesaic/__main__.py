"""`python -m moesaic` is the `moesaic` command."""

import sys

from moesaic.cli import main

sys.exit(main())
