import sys

from fedkeel.cli import main

sys.exit(main())
