"""`python -m bundle` runs the command."""

from bundle.cli.main import main

main()
