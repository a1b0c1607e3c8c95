"""`python -m sooner` is the `sooner` command."""

from sooner.cli import main

main()
