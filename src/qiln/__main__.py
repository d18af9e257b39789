import sys

from qiln.cli import main

sys.exit(main())
