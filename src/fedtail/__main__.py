"""`python -m fedtail`."""

from fedtail.cli.app import main

main()
