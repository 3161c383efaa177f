import sys

from mbrl_il.cli import main

sys.exit(main())
