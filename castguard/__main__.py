import sys

from castguard.cli.main import main

sys.exit(main())
