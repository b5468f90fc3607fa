"""`bayesimg share`: print or locate job templates, completions, models and the brain template."""

import click

from bayesimg.cli.base import Command
from bayesimg.errors import InputError
from bayesimg.io.share import get_share_directory


@click.command(cls=Command)
@click.argument("name", required=False)
@click.option("--path", "print_path", is_flag=True, help="Print NAME's path, not its contents.")
def share(name: str | None, print_path: bool) -> None:
    """Print a batch-job template, the shell completions or an example model, or list them.

    With --path, NAME may also be a directory. `template` holds the ICBM152 2009 symmetric brain
    template, which is not FSL's MNI152.

    \b
    Example:
      bayesimg share slurm/shards.sh > shards.sh
      ls "$(bayesimg share --path template)"
    """
    root = get_share_directory()
    files = {
        str(path.relative_to(root)): path for path in sorted(root.glob("*/*")) if path.is_file()
    }
    directories = {path.parent.name: path.parent for path in files.values()}
    if name is None:
        click.echo(root if print_path else "\n".join(files))
    elif name not in (paths := files | directories if print_path else files):
        raise InputError(f"expected one of {', '.join(paths)}; found {name}")
    elif print_path:
        click.echo(paths[name])
    elif name.endswith(".gz"):
        raise InputError(f"{name} is a binary file: pass --path to print its location")
    else:
        click.echo(paths[name].read_text("utf-8"), nl=False)
