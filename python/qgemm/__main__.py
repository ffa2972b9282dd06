import sys

from qgemm._cli import main

sys.exit(main())
