import sys

from castguard.commands.cli.main import main

sys.exit(main())
