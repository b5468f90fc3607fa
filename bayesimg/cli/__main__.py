"""`python -m bayesimg.cli NAME`: a command from this very interpreter, whatever is on PATH."""

from bayesimg.cli.main import main

main(prog_name="bayesimg")
