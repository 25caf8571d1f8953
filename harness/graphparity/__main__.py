import sys

from graphparity.cli.main import main

sys.exit(main())
