"""`python -m ditto_trio.cli`, for where the `ditto-trio` script is not on the PATH."""

import sys

from ._main import main

sys.exit(main())
