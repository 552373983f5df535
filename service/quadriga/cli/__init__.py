"""The `quadriga` command. docs/researcher/cli.md describes it."""
