"""`python -m waferlens`."""

from waferlens.cli.main import main

main()
