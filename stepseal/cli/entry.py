"""The `stepseal` command, which says what to install where only the client is."""

import sys

from stepseal.core.errors import ConfigurationError
from stepseal.installation import require_full


def main() -> None:
    try:
        require_full("the command line")
    except ConfigurationError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    from stepseal.cli.main import main

    main()
